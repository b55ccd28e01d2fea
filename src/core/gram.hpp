#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "roundel/tensor.hpp"

namespace roundel::detail {

/// The dot products of some vectors with each other, from which Adasum's weights follow.
class Gram {
 public:
  void reset(std::size_t vectors);
  /// Takes in the next `elements` of each vector. `dtype` is a real float; null stands for zeros.
  void add(DType dtype, std::span<const std::byte* const> vectors, std::size_t elements);

  /// They are sums, so ranks that saw different elements can add theirs up.
  [[nodiscard]] std::span<double> products() { return products_; }

  /// The Adasum of the vectors is their sum with these weights. Neighbours are combined in pairs,
  /// then pairs of pairs, and so on, each time as `(1 - a.b / 2a.a) a + (1 - a.b / 2b.b) b`.
  [[nodiscard]] std::vector<double> adasum_weights() const;

 private:
  [[nodiscard]] double product(std::size_t first, std::size_t second) const;

  std::size_t vectors_ = 0;
  /// The lower triangle, row by row.
  std::vector<double> products_;
  std::vector<double> block_;
};

}  // namespace roundel::detail
