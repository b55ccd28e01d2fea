// The kernels' arguments, and their launches. Each kernel's body is a function of its block and
// thread, which the host can call too.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "roundel/tensor.hpp"

namespace roundel::nccl {

constexpr unsigned kThreads = 256;

/// The cast and the scaling that are applied to each element as it is moved.
struct Conversion {
  /// Both are floats, or else the elements are bytes and stay as they are.
  DType from = DType::UInt8;
  DType to = DType::UInt8;
  int divisor = 1;
  double factor = 1;
  /// A further factor, in device memory.
  const double* weight = nullptr;
};

struct CopyRange {
  const std::byte* from;
  std::byte* to;
  std::uint32_t elements;
  /// The first block that works on it.
  std::uint32_t block;
};

/// Gathers tensors into a buffer, or scatters them from it. A copy range's source and destination
/// are either identical or do not overlap.
template <std::size_t Capacity>
struct Move {
  static constexpr std::size_t kCapacity = Capacity;

  Conversion conversion;
  std::uint32_t count = 0;
  CopyRange copy_ranges[Capacity];  // NOLINT(*-c-arrays): std::array is not for devices.
};

// The copy ranges travel as the kernel's arguments, and a launch is slower the larger those are.
using SmallMove = Move<32>;
using LargeMove = Move<1024>;

/// `to[i] = op(prescale * from[v * stride + i]) / divisor * postscale`, from v = 0 up.
struct Fold {
  const std::byte* from;
  std::byte* to;
  std::size_t elements;
  std::size_t stride;
  int vectors;
  DType dtype;
  /// Average is Sum here.
  ReduceOp op = ReduceOp::Sum;
  int divisor = 1;
  double prescale = 1;
  double postscale = 1;
};

/// Adds up the dot products of all pairs of some vectors. A *lane* takes every `lanes`-th element.
struct Products {
  const std::byte* from;
  /// One lower triangle of dot products for each lane.
  double* sums;
  std::size_t elements;
  std::size_t stride;
  std::size_t lanes;
  int vectors;
  DType dtype;
};

/// Turns a triangle of dot products into Adasum's weights.
struct AdasumWeights {
  const double* products;
  double* weights;
  int vectors;
};

/// Makes the context's streams and all later calls fail.
struct FailContext {};

/// Launches a kernel. It is instantiated for each of the argument types above.
template <class Arguments>
cudaError_t launch(const Arguments& arguments, unsigned blocks, cudaStream_t stream);

/// Loads the kernels into the current CUDA context.
cudaError_t load_kernels();

}  // namespace roundel::nccl
