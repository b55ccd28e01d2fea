#pragma once

#include <cstddef>
#include <memory>

namespace roundel::detail {

/// Ordinary memory for a tensor, aligned to a cache line. Throws an Error if there is none.
std::shared_ptr<void> allocate_on_heap(std::size_t bytes);

}  // namespace roundel::detail
