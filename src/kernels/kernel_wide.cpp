// Integer reductions that average or scale.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/kernel.hpp"
#include "kernels/wide.hpp"

namespace roundel::detail {
namespace {

template <class T>
using Partial = std::conditional_t<sizeof(T) == 8, Wide, std::int64_t>;

template <ReduceOp Op>
Wide combine(Wide left, Wide right) {
  if constexpr (Op == ReduceOp::Min) return std::min(left, right);
  if constexpr (Op == ReduceOp::Max) return std::max(left, right);
  const auto a = static_cast<UnsignedWide>(left);
  const auto b = static_cast<UnsignedWide>(right);
  return static_cast<Wide>(Op == ReduceOp::Product ? a * b : a + b);
}

template <class In, class Out, ReduceOp Op>
void fold(const KernelArgs& args) {
  const Scales scales = args.scales;
  for (std::size_t element = 0; element < args.elements; ++element) {
    const auto load = [&](std::size_t source) {
      In value;
      std::memcpy(&value, args.sources[source] + element * sizeof(In), sizeof(In));
      return scale_wide(value, scales.pre, 1);
    };
    Wide folded = load(0);
    for (std::size_t source = 1; source < args.source_count; ++source) {
      folded = combine<Op>(folded, load(source));
    }
    const auto result = static_cast<Out>(scale_wide(folded, scales.post, scales.divisor));
    for (std::size_t target = 0; target < args.target_count; ++target) {
      std::memcpy(args.targets[target] + element * sizeof(Out), &result, sizeof(Out));
    }
  }
}

template <class In, class Out>
Kernel pick_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::Min: return fold<In, Out, ReduceOp::Min>;
    case ReduceOp::Max: return fold<In, Out, ReduceOp::Max>;
    case ReduceOp::Product: return fold<In, Out, ReduceOp::Product>;
    default: return fold<In, Out, ReduceOp::Sum>;
  }
}

template <class T>
Kernel pick(ReduceOp op, Stage stage) {
  if (stage == Stage::WithinHost) return pick_op<T, Partial<T>>(op);
  if (stage == Stage::AcrossHosts) return pick_op<Partial<T>, T>(op);
  return pick_op<T, T>(op);
}

}  // namespace

std::size_t wide_size(DType dtype) {
  return size_of(dtype) == 8 ? sizeof(Partial<std::int64_t>) : sizeof(Partial<std::int32_t>);
}

Kernel wide_kernel(DType dtype, ReduceOp op, Stage stage) {
  switch (dtype) {
    case DType::Int8: return pick<std::int8_t>(op, stage);
    case DType::Int16: return pick<std::int16_t>(op, stage);
    case DType::Int32: return pick<std::int32_t>(op, stage);
    case DType::Int64: return pick<std::int64_t>(op, stage);
    case DType::UInt8: return pick<std::uint8_t>(op, stage);
    case DType::UInt16: return pick<std::uint16_t>(op, stage);
    case DType::UInt32: return pick<std::uint32_t>(op, stage);
    case DType::UInt64: return pick<std::uint64_t>(op, stage);
    default: return nullptr;
  }
}

}  // namespace roundel::detail
