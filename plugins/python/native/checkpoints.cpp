#include "parts.hpp"
#include "sparse_casts.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;
using namespace sparse;
using Path = std::filesystem::path;

/// Runs `action`, and raises file errors as OSError, as Python code expects.
auto with_os_errors(auto action) {
  try {
    return action();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::System) throw;
    const nb::gil_scoped_acquire locked;
    PyErr_Format(PyExc_OSError, "%s", error.what());
    throw nb::python_error();
  }
}

void save_to(const Path& folder, const std::vector<SavedTable>& tables, const DenseState& dense) {
  with_os_errors([&] { save(context(), folder, tables, dense); });
}

Checkpoint open(const Path& folder) {
  return with_os_errors([&] { return Checkpoint(context(), folder); });
}

void load(const Checkpoint& checkpoint, const std::vector<SavedTable>& tables, bool needs_state) {
  with_os_errors([&] { checkpoint.load(tables, needs_state); });
}

void export_to(const Path& folder, const std::string& table, const Path& file) {
  with_os_errors([&] { export_table(folder, table, file); });
}

void export_since(const Path& folder, const std::string& table, const Path& file,
                  const std::vector<Path>& since) {
  with_os_errors([&] { export_delta(folder, table, file, since); });
}

void apply_to(const Path& file, const std::vector<Path>& deltas) {
  with_os_errors([&] { apply_deltas(file, deltas); });
}

}  // namespace

void define_checkpoints(nb::module_& module) {
  using namespace nb::literals;
  define_struct<ExternalArray, decltype(ExternalArray::read), decltype(ExternalArray::write)>(
      module, "ExternalArray", "read", "write");
  define_struct<SavedTable, std::string, Table, decltype(SavedTable::arrays)>(
      module, "SavedTable", "name", "table", "arrays");
  define_struct<DenseState, decltype(DenseState::tensors), std::string>(module, "DenseState",
                                                                        "tensors", "text")
      .def_ro("tensors", &DenseState::tensors)
      .def_ro("text", &DenseState::text);
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("dense", &Checkpoint::dense, kWaits)
      .def("table_names", &Checkpoint::table_names)
      .def("match", &Checkpoint::match, "names"_a)
      .def("state_names", &Checkpoint::state_names, "table"_a)
      .def("load", load, "tables"_a, "needs_state"_a, kWaits);
  module.def("save", save_to, "folder"_a, "tables"_a, "dense"_a, kWaits);
  module.def("open", open, "folder"_a, kWaits);
  module.def("export_table", export_to, "folder"_a, "table"_a, "file"_a, kWaits);
  module.def("export_delta", export_since, "folder"_a, "table"_a, "file"_a, "since"_a, kWaits);
  module.def("apply_deltas", apply_to, "file"_a, "deltas"_a, kWaits);
}

}  // namespace roundel::python
