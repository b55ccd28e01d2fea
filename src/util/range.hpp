#pragma once

#include <algorithm>
#include <cstddef>

#include "util/byte_count.hpp"

namespace roundel::detail {

/// Elements from `begin` up to `end`.
struct Range {
  /// Parts are multiples of this many elements, so that they start on different cache lines.
  static constexpr std::size_t kGrain = 64;

  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }

  /// The index-th stretch of `length` elements; short or empty at the end.
  [[nodiscard]] Range chunk(std::size_t index, std::size_t length) const {
    return {std::min(end, begin + index * length), std::min(end, begin + (index + 1) * length)};
  }
  /// The index-th of `parts` stretches of about equal length.
  [[nodiscard]] Range part(int index, int parts) const {
    return chunk(index, round_up(divide_up(size(), parts), kGrain));
  }
};

}  // namespace roundel::detail
