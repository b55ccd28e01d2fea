#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "roundel/tensor.hpp"

namespace roundel::detail {

/// Ordinary memory for a tensor, aligned to a cache line. Throws an Error if there is none.
std::shared_ptr<void> allocate_on_heap(std::size_t bytes);
Tensor tensor_on_heap(DType dtype, std::vector<std::int64_t> shape);

}  // namespace roundel::detail
