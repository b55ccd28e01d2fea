// Where a kernel runs.
//
// TensorFlow's GPU kernels only enqueue work, all in one stream, and its allocator reuses memory in
// that stream's order. So an operation must follow that stream, and its tensors may be dropped once
// the stream waits for it.
#pragma once

#include <cstdint>

#include "roundel/roundel.h"
#include "tensorflow_api.hpp"

namespace roundel::tensorflow {

struct KernelDevice {
  std::int32_t type = ROUNDEL_CPU;
  std::int32_t index = 0;
  void* stream = nullptr;
  void* cuda_context = nullptr;
  const roundel_allocator* allocator = nullptr;

  [[nodiscard]] bool is_gpu() const { return type != ROUNDEL_CPU; }
};

/// Whether this TensorFlow exports what gpu_of() needs. Its builds without CUDA do not.
bool has_gpu_streams();

/// The device of a GPU kernel. Call it on the kernel's thread, where TensorFlow has made its CUDA
/// context current. Throws if TensorFlow's objects are not those expected.
KernelDevice gpu_of(Context* context);

}  // namespace roundel::tensorflow
