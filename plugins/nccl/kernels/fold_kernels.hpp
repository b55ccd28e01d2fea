// The kernels for arithmetic that NCCL lacks. Each thread computes one output element.
#pragma once

#include "kernels/adasum_weights.hpp"
#include "kernels/wide.hpp"
#include "nccl/kernels/kernels.hpp"
#include "nccl/kernels/numbers.hpp"

namespace roundel::nccl {

/// A NaN on either side gives NaN. `Wrapping` is what sums and products are done in.
template <class Wrapping, class T>
ROUNDEL_PORTABLE T combine(ReduceOp op, T left, T right) {
  const bool is_nan = left != left;  // NOLINT(misc-redundant-expression)
  switch (op) {
    case ReduceOp::Min: return left < right || is_nan ? left : right;
    case ReduceOp::Max: return left > right || is_nan ? left : right;
    case ReduceOp::Product:
      return static_cast<T>(static_cast<Wrapping>(left) * static_cast<Wrapping>(right));
    default: return static_cast<T>(static_cast<Wrapping>(left) + static_cast<Wrapping>(right));
  }
}

template <class T>
ROUNDEL_PORTABLE T fold_element(const Fold& fold, const T* from) {
  if constexpr (std::is_integral_v<T>) {
    detail::Wide result = detail::scale_wide(*from, fold.prescale, 1);
    for (int vector = 1; vector < fold.vectors; ++vector) {
      const detail::Wide value = detail::scale_wide(from[vector * fold.stride], fold.prescale, 1);
      result = combine<detail::UnsignedWide>(fold.op, result, value);
    }
    return static_cast<T>(detail::scale_wide(result, fold.postscale, fold.divisor));
  } else {
    const auto prescale = static_cast<Math<T>>(fold.prescale);
    Math<T> result = widen(*from) * prescale;
    for (int vector = 1; vector < fold.vectors; ++vector) {
      result = combine<Math<T>>(fold.op, result, widen(from[vector * fold.stride]) * prescale);
    }
    return narrow<T>(Scaler<Math<T>>(fold.postscale, fold.divisor)(result));
  }
}

ROUNDEL_PORTABLE inline void run_thread(const Fold& fold, unsigned block, unsigned thread) {
  const std::size_t index = std::size_t{block} * kThreads + thread;
  if (index >= fold.elements) return;
  with_number(fold.dtype, [&]<class T>(T*) {
    reinterpret_cast<T*>(fold.to)[index] =
        fold_element(fold, reinterpret_cast<const T*>(fold.from) + index);
  });
}

ROUNDEL_PORTABLE inline void run_thread(const Products& work, unsigned block, unsigned thread) {
  const std::size_t index = std::size_t{block} * kThreads + thread;
  const std::size_t lane = index % work.lanes;
  const std::size_t pair = index / work.lanes;
  const std::size_t pairs = detail::index_of_product(work.vectors, 0);
  if (pair >= pairs) return;
  std::size_t row = 0;
  while (detail::index_of_product(row + 1, 0) <= pair) ++row;
  const std::size_t column = pair - detail::index_of_product(row, 0);
  with_float(work.dtype, [&]<class T>(T*) {
    const auto* from = reinterpret_cast<const T*>(work.from);
    double sum = 0;
    for (std::size_t at = lane; at < work.elements; at += work.lanes) {
      sum += static_cast<double>(widen(from[row * work.stride + at])) *
             widen(from[column * work.stride + at]);
    }
    work.sums[lane * pairs + pair] += sum;
  });
}

ROUNDEL_PORTABLE inline void run_thread(const AdasumWeights& arguments, unsigned /*block*/,
                                        unsigned thread) {
  if (thread == 0)
    detail::find_adasum_weights(arguments.products, arguments.vectors, arguments.weights);
}

}  // namespace roundel::nccl
