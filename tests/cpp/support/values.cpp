#include "support/values.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace roundel::test {
namespace {

static_assert(std::numeric_limits<Number>::digits >= 64);

/// A 16-bit float, worked out from the definition of IEEE 754 and not with bit tricks.
struct SmallFloat {
  int fraction_bits;

  [[nodiscard]] int top_exponent() const { return (1 << (15 - fraction_bits)) - 1; }
  [[nodiscard]] int bias() const { return top_exponent() / 2; }

  [[nodiscard]] Number decode(std::uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits);
    double magnitude = std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                  std::max(exponent, 1) - bias() - fraction_bits);
    if (exponent == top_exponent()) magnitude = fraction == 0 ? INFINITY : NAN;
    return bits >= 0x8000 ? -magnitude : magnitude;
  }

  [[nodiscard]] std::uint16_t encode(double value) const {
    const int infinity = top_exponent() << fraction_bits;
    if (std::isnan(value)) return infinity + 1;
    int bits = infinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(value == 0 ? -bias() : std::ilogb(value), 1 - bias());
      const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
      bits = std::min(((exponent + bias() - 1) << fraction_bits) + static_cast<int>(steps), bits);
    }
    return bits + (std::signbit(value) ? 0x8000 : 0);
  }
};

SmallFloat small_float(DType dtype) { return {dtype == DType::Float16 ? 10 : 7}; }

std::byte* at(const Tensor& tensor, std::size_t index) {
  return static_cast<std::byte*>(tensor.data) + index * size_of(tensor.dtype);
}

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void write(std::byte* to, auto value) { std::memcpy(to, &value, sizeof value); }

}  // namespace

bool is_float(DType dtype) { return std::count(kFloats.begin(), kFloats.end(), dtype) > 0; }

bool is_unsigned(DType dtype) { return to_string(dtype).starts_with('u') || dtype == DType::Bool; }

void store(const Tensor& tensor, std::size_t index, Number value) {
  std::byte* to = at(tensor, index);
  switch (tensor.dtype) {
    case DType::Bool: return write(to, value != 0);
    case DType::Float32: return write(to, static_cast<float>(value));
    case DType::Float64: return write(to, static_cast<double>(value));
    case DType::Float16:
    case DType::BFloat16:
      return write(to, small_float(tensor.dtype).encode(static_cast<double>(value)));
    default: {
      __extension__ const auto whole = static_cast<__int128>(value);
      std::memcpy(to, &whole, size_of(tensor.dtype));
    }
  }
}

Number load(const Tensor& tensor, std::size_t index) {
  const std::byte* from = at(tensor, index);
  switch (tensor.dtype) {
    case DType::Int8: return read<std::int8_t>(from);
    case DType::Int16: return read<std::int16_t>(from);
    case DType::Int32: return read<std::int32_t>(from);
    case DType::Int64: return read<std::int64_t>(from);
    case DType::UInt16: return read<std::uint16_t>(from);
    case DType::UInt32: return read<std::uint32_t>(from);
    case DType::UInt64: return read<std::uint64_t>(from);
    case DType::Float32: return read<float>(from);
    case DType::Float64: return read<double>(from);
    case DType::Float16:
    case DType::BFloat16: return small_float(tensor.dtype).decode(read<std::uint16_t>(from));
    default: return read<std::uint8_t>(from);
  }
}

Number as(DType dtype, Number value) {
  std::uint64_t cell = 0;
  const Tensor scalar{&cell, dtype};
  store(scalar, 0, value);
  return load(scalar, 0);
}

std::size_t count_of(const Tensor& tensor) { return byte_size(tensor) / size_of(tensor.dtype); }

Tensor fill(Tensor tensor, const Values& values) {
  for (std::size_t i = 0, count = count_of(tensor); i < count; ++i) store(tensor, i, values(i));
  return tensor;
}

Tensor make_tensor(DType dtype, std::vector<std::int64_t> shape, const Values& values) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  // Exactly sized, so that AddressSanitizer sees any access past the end.
  const auto bytes = std::make_shared<std::vector<std::byte>>(byte_size(tensor));
  tensor.data = bytes->data();
  tensor.owner = bytes;
  return fill(std::move(tensor), values);
}

Tensor make_tensor(DType dtype, std::vector<std::int64_t> shape, Number value) {
  return make_tensor(dtype, std::move(shape), [&](std::size_t) { return value; });
}

testing::AssertionResult holds(const Tensor& tensor, const Values& expected) {
  for (std::size_t index = 0, count = count_of(tensor); index < count; ++index) {
    const Number got = load(tensor, index);
    const Number wanted = as(tensor.dtype, expected(index));
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    return testing::AssertionFailure() << to_string(tensor.dtype) << " element " << index << " of "
                                       << count << " is " << got << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult holds(const Tensor& tensor, Number expected) {
  return holds(tensor, [&](std::size_t) { return expected; });
}

Values of_rank(const RankValues& values, int rank) {
  return [=](std::size_t index) { return values(rank, index); };
}

Values reduced(const RankValues& values, int size, ReduceOp op) {
  return [=](std::size_t index) {
    Number result = values(0, index);
    for (int rank = 1; rank < size; ++rank) {
      const Number value = values(rank, index);
      switch (op) {
        case ReduceOp::Min: result = std::min(result, value); break;
        case ReduceOp::Max: result = std::max(result, value); break;
        case ReduceOp::Product: result *= value; break;
        default: result += value;
      }
    }
    return op == ReduceOp::Average ? result / size : result;
  };
}

RankValues small_values(DType dtype, ReduceOp op) {
  return [=](int rank, std::size_t index) -> Number {
    const std::uint64_t bits = scramble(rank, index);
    const auto magnitude = static_cast<Number>(op == ReduceOp::Product ? 1 + bits % 2 : bits % 16);
    return is_unsigned(dtype) || (bits & 64) == 0 ? magnitude : -magnitude;
  };
}

Values noise(int rank, std::size_t first) {
  return
      [=](std::size_t index) { return static_cast<Number>(scramble(rank, first + index) % 101); };
}

Tensor part_of(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  return {at(tensor, first), tensor.dtype, {count}};
}

bool same_bits(const Tensor& left, const Tensor& right) {
  const std::size_t bytes = byte_size(left);
  return bytes == byte_size(right) &&
         (bytes == 0 || std::memcmp(left.data, right.data, bytes) == 0);
}

std::uint64_t scramble(std::uint64_t first, std::uint64_t second) {
  std::uint64_t bits = (first + 1) * 0x9e3779b97f4a7c15U + second;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 29)) * 0xd6e8feb86659fd93U;
  return bits ^ (bits >> 32);
}

}  // namespace roundel::test
