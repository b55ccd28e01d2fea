// Each of these throws an Error that says what is wrong with the tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "engine/operations/operation.hpp"

namespace roundel::detail {

/// Returns the device that all of an operation's tensors are on. `inputs` must not be empty.
Device common_device(std::span<const Tensor> inputs, std::span<const Tensor> outputs);

/// Checks that an operation can take the tensor, and returns its size in bytes.
std::size_t checked_size(const Tensor& tensor);

using Bytes = std::span<const std::byte>;

/// Returns the output's memory.
Bytes require_type(const Tensor& output, DType dtype, std::span<const std::int64_t> shape);

bool overlap(Bytes first, Bytes second);

/// Throws if `part` overlaps `whole`, unless it starts exactly at `offset`, so that each element
/// only overwrites itself.
void require_apart_or_at(Bytes whole, Bytes part, std::size_t offset);

/// In a group, no output may overlap another tensor's input or output.
void require_apart(const Operation& group);

}  // namespace roundel::detail
