#pragma once

#include <string_view>
#include <vector>

#include <nanobind/nanobind.h>

#include "roundel/tensor.hpp"

namespace roundel::python {

/// Views a DLPack capsule without consuming it: the memory lives as long as the capsule does.
Tensor view_of(nanobind::handle capsule);

/// A DLPack capsule that shares the tensor's `owner`.
nanobind::object capsule_of(Tensor tensor);

/// Names such as "float32".
std::vector<std::string_view> dtype_names();
DType dtype_named(std::string_view name);

}  // namespace roundel::python
