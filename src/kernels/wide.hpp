// Integers that are averaged or scaled are summed in 128 bits, so only the result has to fit the
// dtype.
#pragma once

#include <cmath>
#include <cstdint>

#include "util/portable.hpp"

namespace roundel::detail {

__extension__ using Wide = __int128;
__extension__ using UnsignedWide = unsigned __int128;

ROUNDEL_PORTABLE inline bool is_within(Wide value, int bits) {
  return -(Wide{1} << bits) <= value && value <= (Wide{1} << bits);
}

/// `value * factor`, truncated toward zero. It is exact for any sum of 512 ranks' values.
ROUNDEL_PORTABLE inline Wide multiply_wide(Wide value, double factor) {
  int exponent = 0;
  const auto digits = static_cast<std::int64_t>(std::frexp(factor, &exponent) * 0x1p53);
  for (exponent -= 53; !is_within(value, 73); ++exponent) value /= 2;
  const Wide product = value * digits;
  if (exponent <= 0) return exponent < -126 ? 0 : product / (Wide{1} << -exponent);
  if (exponent <= 126 && is_within(product, 126 - exponent)) return product * (Wide{1} << exponent);
  return (product < 0 ? -1 : product > 0 ? 1 : 0) * (Wide{1} << 126);
}

/// `value / divisor * factor`, truncated toward zero.
ROUNDEL_PORTABLE inline Wide scale_wide(Wide value, double factor, int divisor) {
  const bool fits_double = is_within(value, 53);
  if (factor == 1.0) {
    if (divisor == 1) return value;
    return fits_double ? static_cast<std::int64_t>(value) / divisor : value / divisor;
  }
  if (fits_double) {
    // In double, 10 * 0.3 is the 3 that users mean; with more precision it would truncate to 2.
    const double scaled = static_cast<double>(static_cast<std::int64_t>(value)) * factor / divisor;
    if (std::abs(scaled) < 0x1p53) return static_cast<std::int64_t>(scaled);
  }
  return multiply_wide(value, factor) / divisor;
}

}  // namespace roundel::detail
