#include "kernels/reducer.hpp"

#include <bit>
#include <cmath>

#include "kernels/float_mode.hpp"

namespace roundel::detail {
namespace {

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets{
      {"baseline", baseline::simd_kernel, baseline::simd_casts, baseline::simd_swap_copy}};
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C, which clang cannot ask for by name.
  if (__builtin_cpu_supports("avx2"))
    sets.push_back({"avx2", avx2::simd_kernel, avx2::simd_casts, avx2::simd_swap_copy});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::simd_kernel, avx512::simd_casts, avx512::simd_swap_copy});
  }
#endif
  return sets;
}

bool needs_wide_integers(const Reduction& reduction) {
  const bool integer = reduction.dtype >= DType::Int8 && reduction.dtype <= DType::UInt64;
  return integer && (reduction.op == ReduceOp::Average || reduction.prescale != 1.0 ||
                     reduction.postscale != 1.0);
}

/// A host's float16 sum can overflow although the scaled result fits, so it is divided by this
/// power of two before it is sent.
double headroom(const Reduction& reduction, const Layout& layout) {
  const bool shrinks = reduction.op == ReduceOp::Average ||
                       (reduction.op == ReduceOp::Sum && std::abs(reduction.postscale) < 1.0);
  if (reduction.dtype != DType::Float16 || !shrinks) return 1.0;
  return std::bit_ceil(static_cast<unsigned>(layout.largest_host()));
}

Scales scales_of(const Reduction& reduction, const Layout& layout, Stage stage) {
  const int divisor = reduction.op == ReduceOp::Average ? reduction.ranks : 1;
  switch (stage) {
    case Stage::WithinHost: return {reduction.prescale, 1.0 / headroom(reduction, layout), 1};
    case Stage::AcrossHosts: return {headroom(reduction, layout), reduction.postscale, divisor};
    default: return {reduction.prescale, reduction.postscale, divisor};
  }
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  // Never destroyed: the engine may still reduce while the process exits.
  static const auto& sets = *new std::vector<InstructionSet>(detect_instruction_sets());
  return sets;
}

Reducer::Reducer(const Reduction& reduction, const Layout& layout, Stage stage)
    : scales_(scales_of(reduction, layout, stage)) {
  if (needs_wide_integers(reduction)) {
    kernel_ = wide_kernel(reduction.dtype, reduction.op, stage);
    partial_size_ = wide_size(reduction.dtype);
  } else {
    kernel_ = instruction_sets().back().kernel(reduction.dtype, reduction.op);
    partial_size_ = size_of(reduction.dtype);
    keeps_values_ = scales_.pre == 1 && scales_.post == 1 && scales_.divisor == 1;
  }
}

void Reducer::operator()(std::span<const std::byte* const> sources,
                         std::span<std::byte* const> targets, std::size_t elements) const {
  const StandardFloatMode mode;
  kernel_({sources.data(), sources.size(), targets.data(), targets.size(), elements, scales_});
}

}  // namespace roundel::detail
