#pragma once

#include <cstddef>

#include "util/portable.hpp"

namespace roundel::detail {

/// Where the dot product of two vectors lies in the lower triangle of all products, row by row.
ROUNDEL_PORTABLE inline std::size_t index_of_product(std::size_t first, std::size_t second) {
  return first < second ? second * (second + 1) / 2 + first : first * (first + 1) / 2 + second;
}

/// The Adasum of the vectors is their sum with these weights. Neighbours are combined in pairs,
/// then pairs of pairs, and so on, each time as `(1 - a.b / 2a.a) a + (1 - a.b / 2b.b) b`.
ROUNDEL_PORTABLE inline void find_adasum_weights(const double* products, std::size_t vectors,
                                                 double* weights) {
  for (std::size_t i = 0; i < vectors; ++i) weights[i] = 1;
  for (std::size_t width = 1; width < vectors; width *= 2) {
    // A group is the weighted sum of `width` vectors, from the given one on.
    const auto end_of = [&](std::size_t group) {
      return group + width < vectors ? group + width : vectors;
    };
    const auto dot_of = [&](std::size_t left, std::size_t right) {
      double sum = 0;
      for (std::size_t i = left; i < end_of(left); ++i) {
        for (std::size_t j = right; j < end_of(right); ++j)
          sum += weights[i] * weights[j] * products[index_of_product(i, j)];
      }
      return sum;
    };
    const auto shrink = [&](std::size_t group, double shared) {
      double terms = 0;
      for (std::size_t i = group; i < end_of(group); ++i)
        terms += weights[i] * weights[i] * products[index_of_product(i, i)];
      // If a group's vectors cancel out, its norm is only rounding error.
      const double norm = dot_of(group, group);
      if (norm <= terms * 1e-12) return;
      for (std::size_t i = group; i < end_of(group); ++i) weights[i] *= 1 - shared / (2 * norm);
    };
    for (std::size_t left = 0; left + width < vectors; left += 2 * width) {
      const double shared = dot_of(left, left + width);
      shrink(left, shared);
      shrink(left + width, shared);
    }
  }
}

}  // namespace roundel::detail
