// Checks whether two tensors in host memory differ only by rounding error.
#pragma once

#include "roundel/tensor.hpp"

namespace roundel::detail {

/// Whether each element is within two units in the last place of the reference's, plus 1e-5 of the
/// reference's largest finite one (1e-12 for float64). Integers, and values that are not finite,
/// must be equal. The tensors have one dtype and one shape.
[[nodiscard]] bool is_within_rounding(const Tensor& tensor, const Tensor& reference);

/// A one-number summary of a tensor, for comparisons where sending the tensor is not possible.
struct Projection {
  /// The sum of the elements under fixed pseudo-random weights.
  double value = 0;
  /// How far rounding of the elements may move it.
  double tolerance = 0;
};

/// Returns zeros unless the elements are floating-point.
[[nodiscard]] Projection project(const Tensor& tensor);

[[nodiscard]] bool is_within_rounding(const Projection& one, const Projection& other);

}  // namespace roundel::detail
