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

/// The same in a new thread, for the outputs of several operations, each of which may fail alone.
/// A framework's allocator may wait for Python's lock or for memory, and the engine must go on.
std::vector<std::future<std::vector<Tensor>>> allocate_in_background(
    std::function<void()> prepare_thread, std::vector<std::vector<Tensor>> operations);

}  // namespace roundel::detail
