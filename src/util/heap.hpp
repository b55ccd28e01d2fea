#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "roundel/tensor.hpp"
#include "util/byte_count.hpp"

namespace roundel::detail {

constexpr std::size_t kLargestKept = 32 * kMiB;

/// Ordinary memory for a tensor, aligned to a cache line. Throws an Error if there is none. When a
/// large block of at most `largest_kept` bytes is freed, it is kept for the next call.
std::shared_ptr<void> allocate_on_heap(std::size_t bytes, std::size_t largest_kept = kLargestKept);
Tensor tensor_on_heap(DType dtype, std::vector<std::int64_t> shape,
                      std::size_t largest_kept = kLargestKept);

/// Frees the kept block if nothing has used it since the last call.
void trim_heap();

}  // namespace roundel::detail
