// Compiled once for each instruction set, into the namespace ROUNDEL_ISA. It must call no inline
// function from outside this file: the linker could keep the AVX copy of one for every caller.

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include <numbers>

#include "sparse/table/kernels.hpp"

namespace roundel::sparse::detail::ROUNDEL_ISA {
namespace {

/// A cache line of floats. Sums have this many lanes in every build.
constexpr std::size_t kLine = 16;
/// The prefetch distance, in cache lines.
constexpr std::size_t kLinesAhead = 32;

std::size_t rows_ahead(std::size_t width) { return kLinesAhead * kLine / width / 2 + 2; }

/// Prefetches into the L2 cache, which can wait for more lines at once than L1.
void fetch(const void* start, std::size_t width) {
  const auto* const row = static_cast<const float*>(start);
  const std::size_t end = width < kLinesAhead * kLine ? width : kLinesAhead * kLine;
  for (std::size_t at = 0; at < end; at += kLine) __builtin_prefetch(row + at, 0, 2);
}

/// Whole lines go through a loop of fixed length, which needs no checks to be vectorised.
[[gnu::always_inline]] inline void for_each_column(std::size_t width, auto body) {
  std::size_t at = 0;
  for (; at + kLine <= width; at += kLine) {
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#pragma GCC unroll 1
#endif
    for (std::size_t lane = 0; lane < kLine; ++lane) body(at + lane);
  }
  for (; at < width; ++at) body(at);
}

/// MurmurHash3's finaliser.
std::uint32_t mix(std::uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6b;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
  return bits ^ (bits >> 16);
}

struct Float32 {
  using Stored = float;

  static float widen(float value) { return value; }
  static float round(float value, std::uint32_t /*random*/) { return value; }
};

struct BFloat16 {
  using Stored = std::uint16_t;

  static float widen(std::uint32_t bits) { return __builtin_bit_cast(float, bits << 16); }

  static std::uint32_t round(float value, std::uint32_t random) {
    const auto bits = __builtin_bit_cast(std::uint32_t, value);
    return __builtin_isnan(value) != 0 ? 0x7fc0 : (bits + random) >> 16;
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  /// The difference of the exponents' biases, in its place in a float32.
  static constexpr std::uint32_t kRebias = 112 << 23;
  static constexpr std::uint32_t kInfinity = 0x7c00;

  static float widen(std::uint32_t bits) {
    const std::uint32_t size = bits & 0x7fff;
    const float subnormal = static_cast<float>(static_cast<std::int32_t>(size)) * 0x1p-24F;
    const std::uint32_t normal = (size << 13) + (size >= kInfinity ? 2 * kRebias : kRebias);
    const std::uint32_t wide = size < 0x400 ? __builtin_bit_cast(std::uint32_t, subnormal) : normal;
    return __builtin_bit_cast(float, wide | (bits & 0x8000) << 16);
  }

  static std::uint32_t round(float value, std::uint32_t random) {
    const float size = __builtin_fabsf(value);
    const bool is_subnormal = size < 0x1p-14F;
    // Both values are in units of float16's last place, with 13 fractional bits.
    const auto subnormal = static_cast<std::int32_t>((is_subnormal ? size : 0) * 0x1p37F);
    const std::uint32_t normal = __builtin_bit_cast(std::uint32_t, size) - kRebias;
    const std::uint32_t rounded = ((is_subnormal ? subnormal : normal) + (random >> 3)) >> 13;
    const std::uint32_t beyond = __builtin_isnan(value) != 0 ? 0x7e00 : kInfinity;
    const std::uint32_t sign = __builtin_bit_cast(std::uint32_t, value) >> 16 & 0x8000;
    return sign | (rounded < kInfinity ? rounded : beyond);
  }
};

/// The size of a stored row, in floats.
template <class Format>
std::size_t floats_in(std::size_t width) {
  return (width * sizeof(typename Format::Stored) + 2) / sizeof(float);
}

template <class Format>
void move(const RowCopy* moves, std::size_t count, std::size_t width) {
  using Source = const typename Format::Stored*;
  const std::size_t floats_read = floats_in<Format>(width);
  const std::size_t ahead = 2 * rows_ahead(floats_read);
  for (std::size_t index = 0; index < count; ++index) {
    if (index + ahead < count) {
      // Skip the prefetch for consecutive rows, which the hardware prefetcher handles better.
      const RowCopy* const coming = moves + index + ahead;
      if (coming->from != static_cast<Source>(coming[-1].from) + width) {
        fetch(coming->from, floats_read);
      }
      if (coming->to != coming[-1].to + width) fetch(coming->to, width);
    }
    const RowCopy next = moves[index];
    const auto term = [=](std::size_t at) {
      return next.factor * Format::widen(static_cast<Source>(next.from)[at]);
    };
    if (next.adds) {
      for_each_column(width, [=](std::size_t at) { next.to[at] += term(at); });
    } else {
      for_each_column(width, [=](std::size_t at) { next.to[at] = term(at); });
    }
  }
}

template <class Format>
void stream(const RowCopy* moves, std::size_t count, std::size_t width) {
#if defined(__SSE2__)
  const std::size_t floats_read = floats_in<Format>(width);
  const std::size_t ahead = 2 * rows_ahead(floats_read);
  for (std::size_t index = 0; index < count; ++index) {
    if (index + ahead < count) fetch(moves[index + ahead].from, floats_read);
    float* const to = moves[index].to;
    const auto* const stored = static_cast<const typename Format::Stored*>(moves[index].from);
    for (std::size_t at = 0; at < width; at += kLine) {
      float widened[kLine];  // NOLINT(modernize-avoid-c-arrays): std::array's functions are inline
      const float* line = widened;
      if constexpr (sizeof *stored == sizeof(float)) {
        line = stored + at;
      } else {
        for_each_column(
            kLine, [&](std::size_t lane) { widened[lane] = Format::widen(stored[at + lane]); });
      }
#if defined(__AVX512F__)
      _mm512_stream_ps(to + at, _mm512_loadu_ps(line));
#elif defined(__AVX__)
      for (std::size_t lane = 0; lane < kLine; lane += 8) {
        _mm256_stream_ps(to + at + lane, _mm256_loadu_ps(line + lane));
      }
#else
      for (std::size_t lane = 0; lane < kLine; lane += 4) {
        _mm_stream_ps(to + at + lane, _mm_loadu_ps(line + lane));
      }
#endif
    }
  }
  _mm_sfence();
#else
  move<Format>(moves, count, width);
#endif
}

void copy_narrow(const RowCopy* moves, std::size_t count, std::size_t width) {
  const std::size_t floats_read = floats_in<BFloat16>(width);
  const std::size_t ahead = 2 * rows_ahead(floats_read);
  for (std::size_t index = 0; index < count; ++index) {
    if (index + ahead < count) fetch(moves[index + ahead].from, floats_read);
    auto* const to = reinterpret_cast<std::uint16_t*>(moves[index].to);
    const auto* const from = static_cast<const std::uint16_t*>(moves[index].from);
    for_each_column(width, [=](std::size_t at) { to[at] = from[at]; });
  }
}

double dot(const float* left, const float* right, std::size_t count) {
  double lanes[kLine] = {};  // NOLINT(modernize-avoid-c-arrays): std::array's functions are inline
  std::size_t at = 0;
  for (; at + kLine <= count; at += kLine) {
    if (at + kLinesAhead * kLine < count) __builtin_prefetch(left + at + kLinesAhead * kLine);
    for (std::size_t lane = 0; lane < kLine; ++lane) {
      lanes[lane] += static_cast<double>(left[at + lane]) * right[at + lane];
    }
  }
  double sum = 0;
  for (; at < count; ++at) sum += static_cast<double>(left[at]) * right[at];
  for (const double lane : lanes) sum += lane;
  return sum;
}

template <class Format>
void for_each_update(const Update* updates, std::size_t count, std::size_t width,
                     std::size_t state_width, auto body) {
  const std::size_t ahead = rows_ahead(floats_in<Format>(width));
  for (std::size_t index = 0; index < count; ++index) {
    if (index + ahead < count) {
      const Update& coming = updates[index + ahead];
      fetch(coming.row, floats_in<Format>(width));
      fetch(coming.first_state, state_width);
      if (coming.second_state != nullptr) fetch(coming.second_state, state_width);
    }
    body(updates[index]);
  }
}

/// Sets each value of the row to `change(column, value)`.
template <class Format>
[[gnu::always_inline]] inline void change_row(const Update& update, std::size_t width,
                                              auto change) {
  using Stored = typename Format::Stored;
  auto* const row = static_cast<Stored*>(update.row);
  // A uniform seed makes each column's random number uniform. A hash per column would cost more
  // than the update itself.
  const std::uint32_t seed = update.seed;
  const std::uint32_t stride = mix(seed) | 1;
  for_each_column(width, [=](std::size_t at) {
    const std::uint32_t random = (seed + static_cast<std::uint32_t>(at) * stride) >> 16;
    row[at] = static_cast<Stored>(Format::round(change(at, Format::widen(row[at])), random));
  });
}

/// Keeps the denominator above zero, so that a zero gradient gives 0 and not NaN.
float root_plus(float value, float epsilon) {
  const float sum = __builtin_sqrtf(value) + epsilon;
  return sum == 0 ? 1 : sum;
}

template <class Format>
void sgd(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  const float factor = rule.rate * rule.scale;
  for_each_update<Format>(updates, count, width, 0, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      return value - factor * next.gradient[at];
    });
  });
}

template <class Format>
void adagrad(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  for_each_update<Format>(updates, count, width, width, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      const float gradient = rule.scale * next.gradient[at];
      const float sum = next.first_state[at] += gradient * gradient;
      return value - rule.rate * (gradient / root_plus(sum, rule.epsilon));
    });
  });
}

template <class Format>
void rowwise_adagrad(const Update* updates, std::size_t count, std::size_t width,
                     UpdateParams rule) {
  const double to_mean = static_cast<double>(rule.scale) * rule.scale / static_cast<double>(width);
  for_each_update<Format>(updates, count, width, 1, [=](Update next) {
    *next.first_state += static_cast<float>(dot(next.gradient, next.gradient, width) * to_mean);
    const float factor = rule.rate * rule.scale / root_plus(*next.first_state, rule.epsilon);
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      return value - factor * next.gradient[at];
    });
  });
}

template <class Format>
void adam(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  for_each_update<Format>(updates, count, width, width, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      const float gradient = rule.scale * next.gradient[at];
      float first = next.first_state[at];
      float second = next.second_state[at];
      next.first_state[at] = first += rule.one_minus_beta1 * (gradient - first);
      next.second_state[at] = second += rule.one_minus_beta2 * (gradient * gradient - second);
      return rule.kept * value - rule.rate * (first / root_plus(second, rule.epsilon));
    });
  });
}

/// FTRL-Proximal (McMahan and others, 2013). The rate must not be zero.
template <class Format>
void ftrl(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  for_each_update<Format>(updates, count, width, width, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      const float gradient = rule.scale * next.gradient[at];
      const float old_root = __builtin_sqrtf(next.first_state[at]);
      const float root = __builtin_sqrtf(next.first_state[at] += gradient * gradient);
      const float pull = 2 * rule.l2_shrinkage - (root - old_root) / rule.rate;
      const float linear = next.second_state[at] += gradient + pull * value;
      const float within = linear > rule.l1 ? rule.l1 : linear < -rule.l1 ? -rule.l1 : linear;
      const float quadratic = root / rule.rate + 2 * rule.l2;
      return (within - linear) / (quadratic == 0 ? 1 : quadratic);
    });
  });
}

template <class Format, bool LooksAhead>
void momentum(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  const float factor = rule.rate * rule.scale;
  const float kept = 1 - rule.one_minus_beta1;
  for_each_update<Format>(updates, count, width, width, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      const float step = factor * next.gradient[at];
      const float velocity = next.first_state[at] = kept * next.first_state[at] - step;
      return value + (LooksAhead ? kept * velocity - step : velocity);
    });
  });
}

template <class Format>
void adamax(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  for_each_update<Format>(updates, count, width, width, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      const float gradient = rule.scale * next.gradient[at];
      const float first = next.first_state[at] +=
          rule.one_minus_beta1 * (gradient - next.first_state[at]);
      const float decayed = (1 - rule.one_minus_beta2) * next.second_state[at];
      const float size = __builtin_fabsf(gradient);
      const float norm = (next.second_state[at] = decayed > size ? decayed : size) + rule.epsilon;
      return value - rule.rate * (first / (norm == 0 ? 1 : norm));
    });
  });
}

template <class Format>
void adadelta(const Update* updates, std::size_t count, std::size_t width, UpdateParams rule) {
  for_each_update<Format>(updates, count, width, width, [=](Update next) {
    change_row<Format>(next, width, [=](std::size_t at, float value) {
      const float gradient = rule.scale * next.gradient[at];
      float squares = next.first_state[at];
      const float steps = next.second_state[at];
      next.first_state[at] = squares += rule.one_minus_beta2 * (gradient * gradient - squares);
      const float step =
          __builtin_sqrtf(steps + rule.epsilon) * gradient / root_plus(squares + rule.epsilon, 0);
      next.second_state[at] = steps + rule.one_minus_beta2 * (step * step - steps);
      return value - rule.rate * step;
    });
  });
}

/// The n-th random number for this seed, strictly between 0 and 1.
float draw(std::uint64_t seed, std::uint32_t n) {
  const auto low = static_cast<std::uint32_t>(seed);
  const std::uint32_t bits =
      mix(mix(low + n * 0x9e3779b9) ^ static_cast<std::uint32_t>(seed >> 32));
  return (static_cast<float>(static_cast<std::int32_t>(bits >> 9)) + 0.5F) * 0x1p-23F;
}

// The C library's logarithm and sine do not vectorise, and their last bit depends on the processor.

float logarithm(float value) {
  constexpr std::int32_t kRootOfHalf = 0x3f3504f3;
  const auto bits = __builtin_bit_cast(std::int32_t, value);
  const std::int32_t exponent = (bits - kRootOfHalf) >> 23;
  const auto near_one = __builtin_bit_cast(float, bits - exponent * (1 << 23));
  const float x = (near_one - 1) / (near_one + 1);
  const float xx = x * x;
  const float series = x * (2 + xx * (2.F / 3 + xx * (2.F / 5 + xx * (2.F / 7))));
  return series + static_cast<float>(exponent) * std::numbers::ln2_v<float>;
}

/// `x` must be within a quarter turn of zero.
float sine(float x) {
  const float xx = x * x;
  const float tail = 1.F / 5040 - xx * (1.F / 362880 - xx * (1.F / 39916800));
  return x * (1 - xx * (1.F / 6 - xx * (1.F / 120 - xx * tail)));
}

/// By the method of Box and Muller.
void normal(float* row, std::size_t width, std::uint64_t seed) {
  for_each_column(width, [=](std::size_t at) {
    const auto n = static_cast<std::uint32_t>(2 * at);
    const float radius = __builtin_sqrtf(-2 * logarithm(draw(seed, n)));
    row[at] = radius * sine((draw(seed, n + 1) - 0.5F) * std::numbers::pi_v<float>);
  });
}

void uniform(float* row, std::size_t width, std::uint64_t seed) {
  for_each_column(
      width, [=](std::size_t at) { row[at] = 2 * draw(seed, static_cast<std::uint32_t>(at)) - 1; });
}

template <class Format>
constexpr RowKernels kFor{move<Format>,    stream<Format>,          sgd<Format>,
                          adagrad<Format>, rowwise_adagrad<Format>, adam<Format>,
                          ftrl<Format>,    momentum<Format, false>, momentum<Format, true>,
                          adamax<Format>,  adadelta<Format>};

}  // namespace

const Kernels kKernels{kFor<Float32>, kFor<BFloat16>, kFor<Float16>, copy_narrow,
                       dot,           normal,         uniform};

}  // namespace roundel::sparse::detail::ROUNDEL_ISA
