// The private module roundel._native. It knows no framework: tensors are DLPack capsules.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/stream_copy.hpp"
#include "dlpack.hpp"
#include "handles.hpp"
#include "roundel/roundel.hpp"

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

/// Users' arguments are converted here, since nanobind's own error would show this module's
/// signatures and not the argument at fault.
template <class T>
T argument(nb::handle value, const char* name, const char* expected) {
  T result{};
  if (nb::try_cast(value, result)) return result;
  PyErr_Format(PyExc_TypeError, "%s must be %s, not %R", name, expected, value.ptr());
  throw nb::python_error();
}

std::string to_name(nb::handle name) {
  return name.is_none() ? std::string() : argument<std::string>(name, "name", "a string");
}

std::int64_t allreduce(nb::object input, nb::object output, nb::handle name, nb::handle op,
                       nb::handle prescale, nb::handle postscale, nb::object result,
                       nb::object finish) {
  AllreduceOptions options{
      to_name(name),
      ReduceOp{argument<std::uint8_t>(op, "op", "Average, Sum, Min, Max or Product")},
      argument<double>(prescale, "prescale_factor", "a number"),
      argument<double>(postscale, "postscale_factor", "a number")};
  Work work = output.is_none()
                  ? engine().allreduce(view_of(input), std::move(options))
                  : engine().allreduce(view_of(input), view_of(output), std::move(options));
  return add_handle(
      {std::move(work), std::move(input), std::move(output), std::move(result), std::move(finish)});
}

std::int64_t broadcast(nb::object input, nb::object output, nb::handle name, nb::handle root,
                       nb::object result, nb::object finish) {
  Work work = engine().broadcast(view_of(input), view_of(output.is_none() ? input : output),
                                 {to_name(name), argument<int>(root, "root_rank", "a rank")});
  return add_handle(
      {std::move(work), std::move(input), std::move(output), std::move(result), std::move(finish)});
}

std::int64_t allgather(nb::object input, nb::handle name, nb::object finish) {
  Work work = engine().allgather(view_of(input), {to_name(name)});
  return add_handle({std::move(work), std::move(input), nb::none(), nb::none(), std::move(finish)});
}

std::int64_t barrier() {
  return add_handle({engine().barrier(), nb::none(), nb::none(), nb::none(), nb::none()});
}

nb::object empty(std::vector<std::int64_t> shape, std::string_view dtype) {
  return capsule_of(engine().empty(std::move(shape), dtype_named(dtype)));
}

nb::object copy_to_arena(nb::handle capsule) {
  const Tensor source = view_of(capsule);
  Tensor copy = engine().empty(source.shape, source.dtype);
  detail::stream_copy(copy.data, source.data, byte_size(source));
  return capsule_of(std::move(copy));
}

void define(nb::module_& module) {
  nb::object internal_error =
      nb::module_::import_("roundel.common.exceptions").attr("HorovodInternalError");
  nb::register_exception_translator(raise_in_python, internal_error.release().ptr());

  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("version", version);
  module.def(
      "init", [] { init(); }, without_gil);
  module.def("shutdown", roundel::shutdown, without_gil);
  module.def("is_initialized", is_initialized);
  module.def("rank", [] { return engine().rank(); });
  module.def("size", [] { return engine().size(); });
  module.def("local_rank", [] { return engine().local_rank(); });
  module.def("local_size", [] { return engine().local_size(); });
  module.def("cross_rank", [] { return engine().cross_rank(); });
  module.def("cross_size", [] { return engine().cross_size(); });

  using namespace nb::literals;
  module.def("allreduce", allreduce, "input"_a, "output"_a.none(), "name"_a.none(), "op"_a.none(),
             "prescale_factor"_a.none(), "postscale_factor"_a.none(), "result"_a,
             "finish"_a.none());
  module.def("broadcast", broadcast, "input"_a, "output"_a.none(), "name"_a.none(),
             "root_rank"_a.none(), "result"_a, "finish"_a.none());
  module.def("allgather", allgather, "input"_a, "name"_a.none(), "finish"_a);
  module.def("barrier", barrier);
  module.def("poll", poll);
  module.def("synchronize", synchronize);
  module.def("empty", empty);
  module.def("copy_to_arena", copy_to_arena);
  module.def("dtypes", dtype_names);
  module.def("in_arena", [](std::uintptr_t address) {
    return engine().in_arena({reinterpret_cast<void*>(address), DType::UInt8});  // NOLINT(*-to-ptr)
  });
}

}  // namespace
}  // namespace roundel::python

NB_MODULE(_native, module) { roundel::python::define(module); }  // NOLINT
