// Compiled once for each instruction set, into the namespace ROUNDEL_ISA. It must call no inline
// function from outside this file: the linker could keep the AVX copy of one for every caller.

#if defined(__F16C__)
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/kernel.hpp"

namespace roundel::detail::ROUNDEL_ISA {
namespace {

#if defined(__AVX512BW__)
constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr std::size_t kVectorBytes = 32;
#else
constexpr std::size_t kVectorBytes = 16;
#endif

constexpr std::size_t kLine = 64;
/// The processor's own prefetcher stops at the end of each 4 KiB page.
constexpr std::size_t kLookAhead = 2048;

template <class T, std::size_t Bytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using): for g++
};

using Floats = VectorOf<float>::Type;
using Words = VectorOf<std::uint32_t>::Type;
using HalfWords = VectorOf<std::uint16_t, kVectorBytes / 2>::Type;

template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// A format says how elements in memory (Stored) become the lanes that arithmetic runs on (Math).
template <class T>
struct Plain {
  using Element = T;
  using Lane = T;
  using Stored = typename VectorOf<T>::Type;
  using Math = Stored;
  static Math widen(Stored stored) { return stored; }
  static Stored narrow(Math math) { return math; }
};

struct SixteenBits {
  using Element = std::uint16_t;
  using Lane = float;
  using Stored = HalfWords;
  using Math = Floats;
};

struct BFloat16 : SixteenBits {
  static Math widen(Stored stored) {
    return bits_as<Floats>(__builtin_convertvector(stored, Words) << 16);
  }
  static Stored narrow(Math math) {
    const auto bits = bits_as<Words>(math);
    const Words nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    return __builtin_convertvector(nearest_even >> 16, HalfWords);
  }
};

struct Float16 : SixteenBits {
#if defined(__AVX512BW__)
  // Use the masked intrinsics, since the unmasked ones trigger a warning in g++ 12's own header.
  static Math widen(Stored stored) {
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(stored));
  }
  static Stored narrow(Math math) {
    return bits_as<Stored>(_mm512_maskz_cvtps_ph(0xffff, math, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__) && defined(__AVX2__)
  static Math widen(Stored stored) { return _mm256_cvtph_ps(bits_as<__m128i>(stored)); }
  static Stored narrow(Math math) {
    return bits_as<Stored>(_mm256_cvtps_ph(math, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static constexpr std::uint32_t kBiasGap = (127U - 15U) << 23;

  static Math widen(Stored stored) {
    const Words half = __builtin_convertvector(stored, Words);
    const Words magnitude = (half & 0x7fff) << 13;
    const auto finite = bits_as<Words>(bits_as<Floats>(magnitude) * 0x1p112F);
    const Words bits = (half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite;
    return bits_as<Floats>(bits | ((half & 0x8000) << 16));
  }
  static Stored narrow(Math math) {
    const auto bits = bits_as<Words>(math);
    const Words magnitude = bits & 0x7fffffff;
    const Words normal = (magnitude - kBiasGap + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // When 0.5 is added, a float's last bit is worth 2^-24, so the addition rounds to a float16
    // subnormal's precision.
    const Words subnormal = bits_as<Words>(bits_as<Floats>(magnitude) + 0.5F) & 0xffff;
    Words half = magnitude < kBiasGap + (1U << 23) ? subnormal : normal;
    half = magnitude >= kBiasGap + (31U << 23) ? Words{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
    return __builtin_convertvector(half | ((bits >> 16) & 0x8000), HalfWords);
  }
#endif
};

template <class Vector>
auto is_nan(Vector value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

/// Replaces every NaN with the same one, since the compiler decides which operand's NaN an
/// operation returns.
template <class Lane, class Vector>
Vector with_one_nan(Vector value) {
  return is_nan(value) ? Vector{} + static_cast<Lane>(__builtin_nan("")) : value;
}

template <ReduceOp Op, class Vector>
Vector combine(Vector left, Vector right) {
  if constexpr (Op == ReduceOp::Min) return (right < left) | is_nan(right) ? right : left;
  if constexpr (Op == ReduceOp::Max) return (right > left) | is_nan(right) ? right : left;
  if constexpr (Op == ReduceOp::Product) return left * right;
  return left + right;
}

template <class Format, ReduceOp Op>
class Fold {
 public:
  static void run(const KernelArgs& args) {
    const Fold fold(args);
    const std::size_t bytes = args.elements * sizeof(typename Format::Element);
    std::size_t at = 0;
    for (; at + kUnroll * kStep <= bytes; at += kUnroll * kStep) {
      if (at + kLookAhead + kUnroll * kStep <= bytes) fold.prefetch(at + kLookAhead);
      fold.block<kUnroll>(at, kStep);
    }
    for (; at + kStep <= bytes; at += kStep) fold.block<1>(at, kStep);
    // The tail takes the same vector code, so an element's position cannot change its bits.
    if (at < bytes) fold.block<1>(at, bytes - at);
  }

 private:
  using Lane = typename Format::Lane;
  using Math = typename Format::Math;
  using Stored = typename Format::Stored;
  static constexpr bool kFloating = std::is_floating_point_v<Lane>;
  static constexpr std::size_t kStep = sizeof(Stored);
  static constexpr std::size_t kUnroll = 4;

  explicit Fold(const KernelArgs& args) : args_(args) {
    if constexpr (kFloating) {
      const int divisor = args.scales.divisor;
      const bool exact_reciprocal = (divisor & (divisor - 1)) == 0;
      pre_ = static_cast<Lane>(args.scales.pre);
      post_ = static_cast<Lane>(exact_reciprocal ? args.scales.post / divisor : args.scales.post);
      divisor_ = static_cast<Lane>(exact_reciprocal ? 1 : divisor);
    }
  }

  [[gnu::always_inline]] void prefetch(std::size_t at) const {
    for (std::size_t source = 0; source < args_.source_count; ++source) {
      for (std::size_t line = 0; line < kUnroll * kStep; line += kLine) {
        __builtin_prefetch(args_.sources[source] + at + line);
      }
    }
  }

  [[gnu::always_inline]] Math load(const std::byte* from, std::size_t bytes) const {
    Stored stored{};
    std::memcpy(&stored, from, bytes);
    const Math value = Format::widen(stored);
    return kFloating && pre_ != 1 ? value * pre_ : value;
  }

  [[nodiscard, gnu::always_inline]] Stored finish(Math value) const {
    if constexpr (kFloating) {
      if (divisor_ != 1) value /= divisor_;
      if (post_ != 1) value *= post_;
      value = with_one_nan<Lane>(value);
    }
    return Format::narrow(value);
  }

  // NOLINTBEGIN(modernize-avoid-c-arrays): see the top of the file.
  template <std::size_t Vectors>
  [[gnu::always_inline]] void block(std::size_t at, std::size_t bytes) const {
    Math folded[Vectors];
    const std::byte* first = args_.sources[0] + at;
    for (std::size_t v = 0; v < Vectors; ++v) folded[v] = load(first + v * kStep, bytes);
    for (std::size_t source = 1; source < args_.source_count; ++source) {
      const std::byte* from = args_.sources[source] + at;
      for (std::size_t v = 0; v < Vectors; ++v) {
        folded[v] = combine<Op>(folded[v], load(from + v * kStep, bytes));
      }
    }
    Stored results[Vectors];
    for (std::size_t v = 0; v < Vectors; ++v) results[v] = finish(folded[v]);
    for (std::size_t target = 0; target < args_.target_count; ++target) {
      std::byte* to = args_.targets[target] + at;
      for (std::size_t v = 0; v < Vectors; ++v) std::memcpy(to + v * kStep, &results[v], bytes);
    }
  }
  // NOLINTEND(modernize-avoid-c-arrays)

  KernelArgs args_;
  Lane pre_ = 1;
  Lane post_ = 1;
  Lane divisor_ = 1;
};

template <class Ordered, class Arithmetic = Ordered>
Kernel pick(ReduceOp op) {
  switch (op) {
    case ReduceOp::Min: return Fold<Ordered, ReduceOp::Min>::run;
    case ReduceOp::Max: return Fold<Ordered, ReduceOp::Max>::run;
    case ReduceOp::Product: return Fold<Arithmetic, ReduceOp::Product>::run;
    default: return Fold<Arithmetic, ReduceOp::Sum>::run;
  }
}

// Unsigned arithmetic wraps without undefined behaviour, to the same bits.
template <class T>
Kernel pick_integer(ReduceOp op) {
  return pick<Plain<T>, Plain<std::make_unsigned_t<T>>>(op);
}

template <class T, class Format>
class Converter {
 public:
  static Casts casts() { return {each<narrow>, each<widen>}; }

 private:
  static constexpr std::size_t kLanes = sizeof(Floats) / sizeof(float);
  using Wide = typename VectorOf<T, kLanes * sizeof(T)>::Type;

  template <void (*Step)(const std::byte*, std::byte*, std::size_t, std::size_t)>
  static void each(const std::byte* from, std::byte* to, std::size_t elements) {
    std::size_t at = 0;
    for (; at + kLanes <= elements; at += kLanes) Step(from, to, at, kLanes);
    if (at < elements) Step(from, to, at, elements - at);
  }

  [[gnu::always_inline]] static void narrow(const std::byte* from, std::byte* to, std::size_t at,
                                            std::size_t count) {
    Wide wide{};
    std::memcpy(&wide, from + at * sizeof(T), count * sizeof(T));
    const HalfWords half =
        Format::narrow(with_one_nan<float>(__builtin_convertvector(wide, Floats)));
    std::memcpy(to + at * 2, &half, count * 2);
  }

  [[gnu::always_inline]] static void widen(const std::byte* from, std::byte* to, std::size_t at,
                                           std::size_t count) {
    HalfWords half{};
    std::memcpy(&half, from + at * 2, count * 2);
    const Floats floats = Format::widen(half);
    const Wide wide = __builtin_convertvector(floats, Wide);
    std::memcpy(to + at * sizeof(T), &wide, count * sizeof(T));
  }
};

template <class T>
Casts pick_casts(DType narrow) {
  return narrow == DType::Float16 ? Converter<T, Float16>::casts()
                                  : Converter<T, BFloat16>::casts();
}

}  // namespace

void simd_swap_copy(std::byte* room, std::byte* leaving, const std::byte* coming,
                    std::size_t bytes) {
  std::size_t at = 0;
  for (; at + kLine <= bytes; at += kLine) {
    if (at + kLookAhead < bytes) {
      __builtin_prefetch(room + at + kLookAhead, 1);
      __builtin_prefetch(leaving + at + kLookAhead, 1);
      __builtin_prefetch(coming + at + kLookAhead);
    }
    for (std::size_t part = 0; part < kLine; part += kVectorBytes) {
      Words old;
      Words fresh;
      std::memcpy(&old, room + at + part, kVectorBytes);
      std::memcpy(&fresh, coming + at + part, kVectorBytes);
      std::memcpy(room + at + part, &fresh, kVectorBytes);
      std::memcpy(leaving + at + part, &old, kVectorBytes);
    }
  }
  std::memcpy(leaving + at, room + at, bytes - at);
  std::memcpy(room + at, coming + at, bytes - at);
}

Casts simd_casts(DType wide, DType narrow) {
  return wide == DType::Float64 ? pick_casts<double>(narrow) : pick_casts<float>(narrow);
}

Kernel simd_kernel(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::Bool: {
      const bool any = op == ReduceOp::Sum || op == ReduceOp::Max;
      return pick_integer<std::uint8_t>(any ? ReduceOp::Max : ReduceOp::Min);
    }
    case DType::Int8: return pick_integer<std::int8_t>(op);
    case DType::Int16: return pick_integer<std::int16_t>(op);
    case DType::Int32: return pick_integer<std::int32_t>(op);
    case DType::Int64: return pick_integer<std::int64_t>(op);
    case DType::UInt8: return pick_integer<std::uint8_t>(op);
    case DType::UInt16: return pick_integer<std::uint16_t>(op);
    case DType::UInt32: return pick_integer<std::uint32_t>(op);
    case DType::UInt64: return pick_integer<std::uint64_t>(op);
    case DType::Float16: return pick<Float16>(op);
    case DType::BFloat16: return pick<BFloat16>(op);
    case DType::Float32: return pick<Plain<float>>(op);
    case DType::Float64: return pick<Plain<double>>(op);
    default: return nullptr;
  }
}

}  // namespace roundel::detail::ROUNDEL_ISA
