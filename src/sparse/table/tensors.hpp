// Helpers for tensors and errors that the table code shares.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "roundel/sparse/table.hpp"
#include "util/fail.hpp"
#include "util/heap.hpp"

namespace roundel::sparse::detail {

using roundel::detail::fail;
using roundel::detail::refuse;
using roundel::detail::tensor_on_heap;

template <class T>
std::span<T> elements(const Tensor& tensor) {
  return {static_cast<T*>(tensor.data), byte_size(tensor) / sizeof(T)};
}

Tensor tensor_of(std::span<const std::int64_t> values);

/// Throws unless it is `count` float32 values in host memory.
std::span<float> floats_in(const Tensor& tensor, std::size_t count, std::string_view what);
/// A copy of int32 or int64 values in host memory.
std::vector<std::int64_t> integers_in(const Tensor& tensor, std::string_view what);

}  // namespace roundel::sparse::detail
