// Outputs from the caller's roundel_allocator.
#pragma once

#include <functional>
#include <future>
#include <vector>

#include "roundel/tensor.hpp"

namespace roundel::detail {

/// Allocates the tensor's memory with its device's allocator. The memory is safe to use in the
/// order of the returned tensor's stream.
Tensor allocate_from_caller(Tensor tensor);

/// Like allocate_from_caller(), but in a new thread and for several operations, each of which may
/// fail separately. A framework's allocator may block on the GIL or on memory, and must not block
/// the engine.
std::vector<std::future<std::vector<Tensor>>> allocate_in_background(
    std::function<void()> prepare_thread, std::vector<std::vector<Tensor>> operations);

}  // namespace roundel::detail
