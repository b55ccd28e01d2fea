#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// The operations on tensors, which give handles.
void define_collectives(nanobind::module_& module);

/// Blocking operations on Python's own values, for the code that all adapters share.
void define_agreements(nanobind::module_& module);

}  // namespace roundel::python
