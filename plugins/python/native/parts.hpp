#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

void define_lifecycle(nanobind::module_& module);

/// The operations on tensors, which give handles.
void define_collectives(nanobind::module_& module);
void define_simple_calls(nanobind::module_& module);
void define_work_queue(nanobind::module_& module);

/// Blocking operations on Python's own values, for the code that all adapters share.
void define_agreements(nanobind::module_& module);
void define_checksums(nanobind::module_& module);
void define_device_memory(nanobind::module_& module);
void define_elastic(nanobind::module_& module);

/// Sharded tables and their checkpoints, in the submodule `sparse`.
void define_tables(nanobind::module_& module);
void define_checkpoints(nanobind::module_& module);

}  // namespace roundel::python
