// Tensors on a GPU: their streams, outputs from the framework's allocator, and buffers that NCCL
// can register. All of this needs the GIL.
#pragma once

#include <vector>

#include <nanobind/nanobind.h>

#include "roundel/tensor.hpp"

namespace roundel::python {

/// The same as view_of() for a capsule, a list of them, or None. Tensors on a device get its
/// current stream, and the framework's allocator.
std::vector<Tensor> views_of(nanobind::handle capsules);

/// `source(index)` returns the address of a device's current stream, which DLPack capsules do not
/// carry.
void take_streams_from(nanobind::handle source);
void* current_stream(Device device);

/// If the framework's allocator has made this output, hands over the framework's tensor. Otherwise
/// returns a DLPack capsule.
nanobind::object take_output(const Tensor& output);

/// Frees the outputs of failed operations, which the engine's threads cannot do.
void drop_unclaimed_outputs();

}  // namespace roundel::python
