#pragma once

#include <cstddef>

#include "roundel/tensor.hpp"

namespace roundel::detail {

struct Scales {
  double pre = 1.0;
  double post = 1.0;
  int divisor = 1;
};

/// Folds the sources from first to last, and stores `fold(pre * x) / divisor * post` to every
/// target. A target may be one of the sources. No alignment is needed.
struct KernelArgs {
  const std::byte* const* sources;
  std::size_t source_count;
  std::byte* const* targets;
  std::size_t target_count;
  std::size_t elements;
  Scales scales;
};

using Kernel = void (*)(const KernelArgs&);
using Cast = void (*)(const std::byte* from, std::byte* to, std::size_t elements);
/// Moves the bytes of `room` to `leaving`, and those of `coming` to `room`. None may overlap.
using SwapCopy = void (*)(std::byte* room, std::byte* leaving, const std::byte* coming,
                          std::size_t bytes);

/// Between float32 or float64 and a 16-bit float. Narrowing rounds to nearest even.
struct Casts {
  Cast narrow;
  Cast widen;
};

// Each namespace is one build of kernel_simd.cpp, and all give the same bits. Their integer kernels
// wrap on overflow and ignore the scales. They treat Average as Sum.
namespace baseline {
Kernel simd_kernel(DType dtype, ReduceOp op);
Casts simd_casts(DType wide, DType narrow);
void simd_swap_copy(std::byte* room, std::byte* leaving, const std::byte* coming,
                    std::size_t bytes);
}  // namespace baseline
namespace avx2 {
Kernel simd_kernel(DType dtype, ReduceOp op);
Casts simd_casts(DType wide, DType narrow);
void simd_swap_copy(std::byte* room, std::byte* leaving, const std::byte* coming,
                    std::size_t bytes);
}  // namespace avx2
namespace avx512 {
Kernel simd_kernel(DType dtype, ReduceOp op);
Casts simd_casts(DType wide, DType narrow);
void simd_swap_copy(std::byte* room, std::byte* leaving, const std::byte* coming,
                    std::size_t bytes);
}  // namespace avx512

/// Across hosts a reduction has two stages, with one partial result for each host between them.
enum class Stage { Whole, WithinHost, AcrossHosts };

/// Integer kernels that honour the scales. Their partial results are `wide_size(dtype)` bytes each.
Kernel wide_kernel(DType dtype, ReduceOp op, Stage stage);
std::size_t wide_size(DType dtype);

}  // namespace roundel::detail
