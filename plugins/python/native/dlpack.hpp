#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include <nanobind/nanobind.h>

#include "roundel/tensor.hpp"

namespace roundel::python {

/// Views a DLPack capsule without consuming it: the memory lives as long as the capsule does.
Tensor view_of(nanobind::handle capsule);
/// Takes a framework's `__dlpack_c_exchange_api__`, which reads its tensors without making
/// capsules.
void view_tensors_with(nanobind::handle api);
/// Views a framework's tensor if it holds contiguous real numbers in host memory, of a dtype of the
/// engine's. Without an exchange API, `to_dlpack(tensor)` must give a capsule.
std::optional<Tensor> view_if_simple(nanobind::handle tensor, nanobind::handle to_dlpack);

/// Throws for a tensor on a device.
const std::byte* host_bytes(const Tensor& tensor);

/// A DLPack capsule that shares the tensor's `owner`.
nanobind::object capsule_of(Tensor tensor);

/// If the capsule's dtype is `from`, makes it `to`, of the same size, and returns true.
bool relabel(nanobind::handle capsule, std::string_view from, std::string_view to);

/// Names such as "float32".
std::vector<std::string_view> dtype_names();
DType dtype_named(std::string_view name);

}  // namespace roundel::python
