// The private module roundel._native. It knows no framework: tensors are DLPack capsules.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "device_memory.hpp"
#include "dlpack.hpp"
#include "gradient_memory.hpp"
#include "handles.hpp"
#include "kernels/copy.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"
#include "util/config.hpp"
#include "without_gil.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

void raise_in_python(const std::exception_ptr& thrown, void* internal_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    auto* type = static_cast<PyObject*>(internal_error);
    switch (error.code()) {
      case ErrorCode::InvalidArgument:
      case ErrorCode::NotInitialized:
      case ErrorCode::DuplicateName: type = PyExc_ValueError; break;
      case ErrorCode::OutOfMemory: type = PyExc_MemoryError; break;
      default: break;
    }
    // Unlike PyErr_SetString, this tolerates bytes that are not UTF-8.
    PyErr_Format(type, "%s", error.what());
  }
}

nb::object empty(std::vector<std::int64_t> shape, std::string_view dtype) {
  return capsule_of(engine().empty(std::move(shape), dtype_named(dtype)));
}

nb::object copy_to_arena(nb::handle capsule) {
  const Tensor source = view_of(capsule);
  Tensor copy = empty_gradient(source.dtype, source.shape);
  detail::stream_copy(copy.data, host_bytes(source), byte_size(source));
  return capsule_of(std::move(copy));
}

nb::dict stats() {
  const Stats stats = engine().stats();
  nb::dict collectives;
  for (const auto& [name, totals] : stats.collectives) {
    nb::dict fields;
    fields["operations"] = totals.operations;
    fields["tensors"] = totals.tensors;
    fields["bytes"] = totals.bytes;
    fields["batches"] = totals.batches;
    fields["seconds"] = totals.seconds;
    collectives[name.c_str()] = fields;
  }
  nb::dict result;
  result["collectives"] = collectives;
  result["seconds_waited"] = stats.seconds_waited;
  return result;
}

void start_timeline(const nb::bytes& path) {
  const std::string text(path.c_str(), path.size());
  const WithoutGil unlocked;
  engine().start_timeline(text);
}

void define(nb::module_& module) {
  nb::object internal_error =
      nb::module_::import_("roundel.common.exceptions").attr("HorovodInternalError");
  nb::register_exception_translator(raise_in_python, internal_error.release().ptr());

  using namespace nb::literals;
  const nb::call_guard<WithoutGil> without_gil;
  module.def("version", version);
  module.def("rank", [] { return engine().rank(); });
  module.def("size", [] { return engine().size(); });
  module.def("local_rank", [] { return engine().local_rank(); });
  module.def("local_size", [] { return engine().local_size(); });
  module.def("cross_rank", [] { return engine().cross_rank(); });
  module.def("cross_size", [] { return engine().cross_size(); });
  module.def("is_homogeneous", [] { return engine().is_homogeneous(); });
  module.def("mpi_threads_supported", [] { return engine().mpi_threads_supported(); });
  module.def("verify_every", [] { return detail::Config::from_environment().verify_every; });
  module.def("tensorflow_staging",
             [] { return detail::Config::from_environment().tensorflow_staging; });
  module.def("stats", stats, nb::sig("def stats() -> dict[str, typing.Any]"));
  module.def("start_timeline", start_timeline, "path"_a);
  module.def("stop_timeline", [] { engine().stop_timeline(); }, without_gil);

  nb::class_<ProcessSet>(module, "Members", "The ranks of a process set.")
      .def(nb::init<std::vector<int>>(), "ranks"_a);
  module.def("empty", empty, "shape"_a, "dtype"_a, "A DLPack capsule of new memory in the arena.");
  module.def("copy_to_arena", copy_to_arena, "capsule"_a);
  module.def("take_streams_from", take_streams_from, "source"_a,
             "`source(index)` returns the address of a GPU's current stream.");
  module.def("refuse_overlap_with", refuse_overlap_with, "counter"_a,
             "`counter()` returns how many collectives the framework has run on NCCL.");
  module.def("nccl_version", [] { return ROUNDEL_NCCL_VERSION; });
  module.def("relabel", relabel, "capsule"_a, "old"_a, "new"_a,
             "Changes the capsule's dtype if it is `old`, and returns whether it was.");
  module.def("dtypes", dtype_names);
  module.def(
      "in_arena",
      [](std::uintptr_t address) {
        return engine().in_arena(
            {reinterpret_cast<void*>(address), DType::UInt8});  // NOLINT(*-to-ptr)
      },
      "address"_a);
  define_lifecycle(module);
  define_collectives(module);
  define_simple_calls(module);
  define_work_queue(module);
  define_agreements(module);
  define_checksums(module);
  define_device_memory(module);
  define_elastic(module);
  nb::module_ sparse = module.def_submodule("sparse");
  define_tables(sparse);
  define_checkpoints(sparse);
  // Process sets live in Python's modules until the interpreter ends.
  nb::set_leak_warnings(false);
}

}  // namespace
}  // namespace roundel::python

NB_MODULE(_native, module) { roundel::python::define(module); }  // NOLINT
