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

  /// The products are sums, so ranks that saw different elements can add theirs up.
  [[nodiscard]] std::span<double> products() { return products_; }

  [[nodiscard]] std::vector<double> adasum_weights() const;

 private:
  std::size_t vectors_ = 0;
  /// The lower triangle, row by row.
  std::vector<double> products_;
  std::vector<double> block_;
};

}  // namespace roundel::detail
