// The kernel that packs and unpacks. A thread takes *units*: as many elements as make whole 16-byte
// vectors on both sides. Units are aligned where they are stored, and shifted into place on
// loading.
#pragma once

#include <cstring>

#include "nccl/kernels/kernels.hpp"
#include "nccl/kernels/numbers.hpp"

#ifdef __CUDA_ARCH__
#define ROUNDEL_UNROLL _Pragma("unroll")
#else
#define ROUNDEL_UNROLL
#endif

namespace roundel::nccl {

constexpr unsigned kVectorBytes = 16;
constexpr unsigned kUnitsPerThread = 4;

/// The elements in one unit. The arguments are the sizes of one element on each side.
ROUNDEL_PORTABLE constexpr unsigned unit_length(unsigned from_size, unsigned to_size) {
  return kVectorBytes / (from_size < to_size ? from_size : to_size);
}

/// The blocks that a copy range needs.
constexpr std::uint32_t blocks_for(std::uint32_t elements, unsigned unit) {
  return elements / unit / (kThreads * kUnitsPerThread) + 1;
}

// NOLINTBEGIN(*-c-arrays): std::array is not for devices.
struct __attribute__((aligned(kVectorBytes), may_alias)) Vector {
  std::uint32_t words[4];
};

template <unsigned Count>
struct Vectors {
  Vector items[Count];
};

/// Constant indices keep the words in registers.
template <unsigned Words, unsigned Count>
ROUNDEL_PORTABLE Vectors<Count> shifted(const Vectors<Count + 1>& wide, unsigned bits) {
  const auto word = [&](unsigned index) -> std::uint64_t {
    return wide.items[index / 4].words[index % 4];
  };
  Vectors<Count> result;
  ROUNDEL_UNROLL
  for (unsigned index = 0; index < 4 * Count; ++index) {
    result.items[index / 4].words[index % 4] =
        static_cast<std::uint32_t>((word(index + Words + 1) << 32 | word(index + Words)) >> bits);
  }
  return result;
}

/// Unless `offset` is 0, it reads one vector more.
template <unsigned Count>
ROUNDEL_PORTABLE Vectors<Count> load_vectors(const Vector* from, unsigned offset) {
  Vectors<Count + 1> wide;
  ROUNDEL_UNROLL
  for (unsigned index = 0; index < Count; ++index) wide.items[index] = from[index];
  wide.items[Count] = offset == 0 ? Vector{} : from[Count];
  const unsigned bits = offset % 4 * 8;
  switch (offset / 4) {
    case 0: return shifted<0, Count>(wide, bits);
    case 1: return shifted<1, Count>(wide, bits);
    case 2: return shifted<2, Count>(wide, bits);
    default: return shifted<3, Count>(wide, bits);
  }
}

template <class From, class To>
class Mover {
 public:
  ROUNDEL_PORTABLE Mover(const Conversion& conversion, const CopyRange& copy_range)
      : scale_(conversion.factor * (conversion.weight == nullptr ? 1 : *conversion.weight),
               conversion.divisor),
        from_(reinterpret_cast<const From*>(copy_range.from)),
        to_(reinterpret_cast<To*>(copy_range.to)),
        elements_(copy_range.elements) {
    std::uint32_t head = (kVectorBytes - misalignment(to_)) % kVectorBytes / sizeof(To);
    offset_ = (misalignment(from_) + head * sizeof(From)) % kVectorBytes;
    // A shifted load reaches before and past its unit, and must stay within the tensor.
    const std::uint32_t margin = offset_ == 0 ? 0 : kUnit;
    head += margin;
    head_ = head < elements_ ? head : elements_;
    units_ = elements_ - head_ < margin ? 0 : (elements_ - head_ - margin) / kUnit;
  }

  /// `block` counts from the copy range's first.
  ROUNDEL_PORTABLE void operator()(unsigned block, unsigned thread) const {
    const std::uint32_t first = block * kThreads * kUnitsPerThread + thread;
    // All loads come first, so that they are under way together.
    Vectors<kLoads> loaded[kUnitsPerThread] = {};
    ROUNDEL_UNROLL
    for (unsigned turn = 0; turn < kUnitsPerThread; ++turn) {
      if (first + turn * kThreads < units_) loaded[turn] = load(first + turn * kThreads);
    }
    ROUNDEL_UNROLL
    for (unsigned turn = 0; turn < kUnitsPerThread; ++turn) {
      if (first + turn * kThreads < units_) store(first + turn * kThreads, loaded[turn]);
    }
    // Handle the elements before the first unit and after the last. They add up to less than four
    // units.
    const std::uint32_t loose = thread < head_ ? thread : thread + units_ * kUnit;
    if (block == 0 && loose < elements_) to_[loose] = convert(from_[loose]);
  }

 private:
  static constexpr unsigned kUnit = unit_length(sizeof(From), sizeof(To));
  static constexpr unsigned kLoads = kUnit * sizeof(From) / kVectorBytes;
  static constexpr unsigned kStores = kUnit * sizeof(To) / kVectorBytes;
  using Float = std::conditional_t<sizeof(From) == 8 || sizeof(To) == 8, double, float>;

  ROUNDEL_PORTABLE static unsigned misalignment(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) % kVectorBytes;
  }

  [[nodiscard]] ROUNDEL_PORTABLE To convert(From value) const {
    if constexpr (sizeof(From) == 1) {
      return value;
    } else if constexpr (sizeof(From) < sizeof(To)) {
      // Round the scaled value to the compressed type before widening it, as the host does.
      return widen(narrow<From>(scale_(widen(value))));
    } else {
      return narrow<To>(scale_(widen(value)));
    }
  }

  [[nodiscard]] ROUNDEL_PORTABLE Vectors<kLoads> load(std::uint32_t unit) const {
    const auto* start = reinterpret_cast<const char*>(from_ + head_ + std::size_t{unit} * kUnit);
    return load_vectors<kLoads>(reinterpret_cast<const Vector*>(start - offset_), offset_);
  }

  ROUNDEL_PORTABLE void store(std::uint32_t unit, const Vectors<kLoads>& loaded) const {
    Vectors<kStores> stored;
    if constexpr (sizeof(From) == 1) {
      stored = loaded;
    } else {
      From before[kUnit];
      To after[kUnit];
      memcpy(static_cast<void*>(before), &loaded, sizeof loaded);
      ROUNDEL_UNROLL
      for (unsigned index = 0; index < kUnit; ++index) after[index] = convert(before[index]);
      memcpy(&stored, static_cast<const void*>(after), sizeof stored);
    }
    auto* target = reinterpret_cast<Vector*>(to_ + head_ + std::size_t{unit} * kUnit);
    ROUNDEL_UNROLL
    for (unsigned index = 0; index < kStores; ++index) target[index] = stored.items[index];
  }

  Scaler<Float> scale_;
  const From* from_;
  To* to_;
  std::uint32_t elements_;
  /// The elements before the first unit.
  std::uint32_t head_ = 0;
  std::uint32_t units_ = 0;
  /// By how many bytes a unit's source lies past a vector's start.
  unsigned offset_ = 0;
};
// NOLINTEND(*-c-arrays)

template <std::size_t Capacity>
ROUNDEL_PORTABLE CopyRange copy_range_of(const Move<Capacity>& move, unsigned block) {
  std::uint32_t low = 0;
  for (std::uint32_t high = move.count; high - low > 1;) {
    const std::uint32_t middle = (low + high) / 2;
    (move.copy_ranges[middle].block <= block ? low : high) = middle;
  }
  return move.copy_ranges[low];
}

/// A thread of a move without a conversion.
template <std::size_t Capacity>
ROUNDEL_PORTABLE void copy_bytes(const Move<Capacity>& move, unsigned block, unsigned thread) {
  const CopyRange copy_range = copy_range_of(move, block);
  Mover<std::uint8_t, std::uint8_t>({}, copy_range)(block - copy_range.block, thread);
}

template <std::size_t Capacity>
ROUNDEL_PORTABLE void run_thread(const Move<Capacity>& move, unsigned block, unsigned thread) {
  const Conversion conversion = move.conversion;
  if (conversion.from == DType::UInt8) return copy_bytes(move, block, thread);
  const CopyRange copy_range = copy_range_of(move, block);
  with_float(conversion.from, [&]<class From>(From*) {
    with_float(conversion.to, [&]<class To>(To*) {
      if constexpr (std::is_same_v<From, To> || kIsHalf<From> != kIsHalf<To>) {
        Mover<From, To>(conversion, copy_range)(block - copy_range.block, thread);
      }
    });
  });
}

}  // namespace roundel::nccl
