// Memory on a GPU: outputs from the framework's allocator, and buffers that NCCL can register.
// All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "roundel/tensor.hpp"

namespace roundel::python {

/// Null until the framework's adapter has called `take_outputs_from`.
const roundel_allocator* output_allocator();

/// If output_allocator() has made this output, hands over the framework's tensor. Otherwise
/// returns a DLPack capsule.
nanobind::object take_output(const Tensor& output);

/// Frees the outputs of failed operations, which the engine's threads cannot do.
void drop_unclaimed_outputs();

}  // namespace roundel::python
