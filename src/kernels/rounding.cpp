#include "kernels/rounding.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <span>

#include "kernels/codec.hpp"
#include "kernels/doubles.hpp"

namespace roundel::detail {
namespace {

struct Tolerance {
  double of_element;
  double of_largest;
};

std::optional<Tolerance> tolerance_for(DType real) {
  switch (real) {
    case DType::Float16: return Tolerance{0x1p-9, 1e-5};
    case DType::BFloat16: return Tolerance{0x1p-6, 1e-5};
    case DType::Float32: return Tolerance{0x1p-22, 1e-5};
    case DType::Float64: return Tolerance{0x1p-51, 1e-12};
    default: return std::nullopt;
  }
}

/// Reads a tensor block by block. A complex number is two real ones.
class BlockReader {
 public:
  explicit BlockReader(const Tensor& tensor)
      : dtype_(Codec(tensor.dtype, Compression::None).stored()),
        next_(static_cast<const std::byte*>(tensor.data)),
        left_(byte_size(tensor) / size_of(dtype_)) {}

  [[nodiscard]] DType dtype() const { return dtype_; }

  /// Returns the next block, valid until the next call. It is empty at the end.
  std::span<const double> read() {
    const std::size_t count = std::min(left_, block_.size());
    if (count > 0) load_doubles(dtype_, next_, block_.data(), count);
    next_ += count * size_of(dtype_);
    left_ -= count;
    return {block_.data(), count};
  }

 private:
  DType dtype_;
  const std::byte* next_;
  std::size_t left_;
  std::array<double, kDoublesInBlock> block_{};
};

double largest_finite(const Tensor& tensor) {
  double largest = 0;
  BlockReader reader(tensor);
  for (auto block = reader.read(); !block.empty(); block = reader.read()) {
    for (const double value : block) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
  }
  return largest;
}

bool is_within(double value, double reference, double tolerance) {
  if (std::isfinite(reference)) return std::abs(value - reference) <= tolerance;
  return value == reference || (std::isnan(value) && std::isnan(reference));
}

}  // namespace

bool is_within_rounding(const Tensor& tensor, const Tensor& reference) {
  BlockReader ours(tensor);
  BlockReader theirs(reference);
  const auto tolerance = tolerance_for(ours.dtype());
  if (!tolerance) return std::memcmp(tensor.data, reference.data, byte_size(tensor)) == 0;
  const double floor = tolerance->of_largest * largest_finite(reference);
  const auto is_close = [&](double value, double expected) {
    return is_within(value, expected, floor + tolerance->of_element * std::abs(expected));
  };
  for (auto block = ours.read(); !block.empty(); block = ours.read()) {
    if (!std::ranges::equal(block, theirs.read(), is_close)) return false;
  }
  return true;
}

Projection project(const Tensor& tensor) {
  BlockReader reader(tensor);
  const auto tolerance = tolerance_for(reader.dtype());
  if (!tolerance) return {};
  double sum = 0;
  double squares = 0;
  // A linear congruential generator, whose high bits give weights in [-1, 1).
  std::uint64_t state = 0;
  for (auto block = reader.read(); !block.empty(); block = reader.read()) {
    for (const double value : block) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      if (!std::isfinite(value)) continue;  // A mask's -inf must not hide the other elements.
      sum += value * static_cast<double>(static_cast<std::int64_t>(state)) * 0x1p-63;
      squares += value * value;
    }
  }
  return {sum, (tolerance->of_element + tolerance->of_largest) * std::sqrt(squares)};
}

bool is_within_rounding(const Projection& one, const Projection& other) {
  return is_within(one.value, other.value, std::max(one.tolerance, other.tolerance));
}

}  // namespace roundel::detail
