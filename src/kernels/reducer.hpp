#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/kernel.hpp"
#include "util/layout.hpp"

namespace roundel::detail {

/// What a reduction computes, in the dtype that its elements travel in.
struct Reduction {
  DType dtype = DType::Float32;
  ReduceOp op = ReduceOp::Sum;
  double prescale = 1.0;
  double postscale = 1.0;
  /// What Average divides by. Ranks that have joined count, although they add nothing.
  int ranks = 1;
};

struct InstructionSet {
  std::string_view name;
  Kernel (*kernel)(DType, ReduceOp);
  Casts (*casts)(DType, DType);
  SwapCopy swap_copy;
};

/// The instruction sets that this processor supports, the fastest last.
const std::vector<InstructionSet>& instruction_sets();

/// One stage of a reduction over the ranks of a layout, bound to the fastest kernel.
class Reducer {
 public:
  Reducer(const Reduction& reduction, const Layout& layout, Stage stage);

  void operator()(std::span<const std::byte* const> sources, std::span<std::byte* const> targets,
                  std::size_t elements) const;

  /// Whether reducing a single source returns it unchanged.
  [[nodiscard]] bool keeps_values() const { return keeps_values_; }
  /// Bytes in one element of a host's partial result.
  [[nodiscard]] std::size_t partial_size() const { return partial_size_; }

 private:
  Kernel kernel_;
  Scales scales_;
  std::size_t partial_size_;
  bool keeps_values_ = false;
};

}  // namespace roundel::detail
