#pragma once

#include <cstddef>

#include "roundel/tensor.hpp"

namespace roundel::detail {

/// The most elements that one call of load_doubles() takes.
constexpr std::size_t kDoublesInBlock = 256;

/// Widens elements of a real floating-point dtype.
void load_doubles(DType dtype, const std::byte* from, double* to, std::size_t elements);

}  // namespace roundel::detail
