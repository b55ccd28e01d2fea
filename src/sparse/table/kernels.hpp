// The loops over rows. Each instruction set has a build of them, and all give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::sparse::detail {

/// `to = factor * from`, or with `adds`, `to += factor * from`.
struct RowCopy {
  float* to;
  /// In the kernel's format.
  const void* from;
  float factor;
  bool adds;
};

struct Update {
  /// In the kernel's format.
  void* row;
  float* first_state;
  float* second_state;
  const float* gradient;
  /// Seeds the stochastic rounding of a 16-bit row.
  std::uint32_t seed = 0;
};

struct UpdateParams {
  /// For Adam and Adamax, with the bias correction in it.
  float rate;
  float scale;
  float epsilon;
  float one_minus_beta1;
  float one_minus_beta2;
  /// For Adam: the factor by which weight decay multiplies a row.
  float kept = 1;
  // For Ftrl.
  float l1 = 0;
  float l2 = 0;
  float l2_shrinkage = 0;
};

using CopyKernel = void (*)(const RowCopy*, std::size_t count, std::size_t width);
using Updater = void (*)(const Update*, std::size_t count, std::size_t width, UpdateParams);

/// The kernels for one storage format. Updates of 16-bit rows use stochastic rounding, which is
/// unbiased.
struct RowKernels {
  CopyKernel move;
  /// Only copies, with stores that bypass the cache. Destination rows must be whole cache lines.
  CopyKernel stream;
  Updater sgd;
  Updater adagrad;
  Updater rowwise_adagrad;
  Updater adam;
  Updater ftrl;
  Updater momentum;
  Updater nesterov;
  Updater adamax;
  Updater adadelta;
};

struct Kernels {
  using Sampler = void (*)(float* row, std::size_t width, std::uint64_t seed);

  RowKernels float32;
  RowKernels bfloat16;
  RowKernels float16;
  /// Copies rows of 16 bits as they are.
  CopyKernel copy_narrow;
  double (*dot)(const float*, const float*, std::size_t count);
  Sampler normal;
  /// Between -1 and 1.
  Sampler uniform;
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

/// The fastest build that this processor supports.
const Kernels& kernels();

}  // namespace roundel::sparse::detail
