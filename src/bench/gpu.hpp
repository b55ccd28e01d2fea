#pragma once

#include "bench/calls.hpp"

namespace roundel::bench {

/// This rank's GPU. It lives in a library of its own, so that the program runs without CUDA.
class Gpu {
 public:
  virtual ~Gpu() = default;

  /// The tensor is filled with zeros.
  virtual Tensor allocate(std::size_t elements, DType dtype) = 0;
  /// Copies between the host and the GPU in the tensors' stream, and waits for the copy.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  virtual void synchronize() = 0;
  /// Only enqueues. All ranks ask for it together.
  virtual Call nccl_call(const Problem& problem, const Buffers& buffers) = 0;
};

/// The library's one symbol. `share` copies rank 0's bytes to all ranks.
using OpenGpu = Gpu*(int rank, int ranks, int local_rank, void (*share)(void* bytes, int count));

/// All ranks call it together. The GPU stays open until the process exits.
Gpu& open_gpu(const Engine& engine);

}  // namespace roundel::bench
