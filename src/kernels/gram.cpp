#include "kernels/gram.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/adasum_weights.hpp"
#include "kernels/doubles.hpp"
#include "kernels/float_mode.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kBlock = kDoublesInBlock;

// Separate sums let the compiler use vectors without changing the order of any addition.
double dot(const double* left, const double* right) {
  std::array<double, 8> sums{};
  for (std::size_t at = 0; at < kBlock; at += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += left[at + lane] * right[at + lane];
    }
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

void Gram::reset(std::size_t vectors) {
  vectors_ = vectors;
  products_.assign(vectors * (vectors + 1) / 2, 0.0);
  block_.resize(vectors * kBlock);
}

void Gram::add(DType dtype, std::span<const std::byte* const> vectors, std::size_t elements) {
  const StandardFloatMode mode;
  for (std::size_t at = 0; at < elements; at += kBlock) {
    double* sum = products_.data();
    for (std::size_t row = 0; row < vectors_; ++row) {
      double* const values = &block_[row * kBlock];
      const std::size_t count = vectors[row] == nullptr ? 0 : std::min(kBlock, elements - at);
      if (count > 0) load_doubles(dtype, vectors[row] + at * size_of(dtype), values, count);
      std::fill(values + count, values + kBlock, 0.0);
      for (std::size_t other = 0; other <= row; ++other)
        *sum++ += dot(values, &block_[other * kBlock]);
    }
  }
}

std::vector<double> Gram::adasum_weights() const {
  const StandardFloatMode mode;
  std::vector<double> weights(vectors_);
  find_adasum_weights(products_.data(), vectors_, weights.data());
  return weights;
}

}  // namespace roundel::detail
