#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "roundel/backend.h"
#include "util/range.hpp"

namespace roundel::nccl {

using detail::Range;

/// Tensors seen as one array of elements.
class FusedView {
 public:
  FusedView(const roundel_parcel& fused, std::size_t element_size);

  [[nodiscard]] std::size_t element_size() const { return element_size_; }
  [[nodiscard]] std::size_t tensor_count() const { return pieces_.size(); }
  [[nodiscard]] Range all() const { return {0, ends_.empty() ? 0 : ends_.back()}; }

  /// Splits the view into windows of at most `most` elements. Only the tensors' sizes count, so all
  /// ranks get the same windows. A large tensor gets windows of its own, of up to `most_alone`
  /// elements, which need no packing.
  [[nodiscard]] std::vector<Range> windows(std::size_t most, std::size_t most_alone) const;

  /// The address of the range if it is contiguous in memory, and otherwise null.
  [[nodiscard]] const std::byte* contiguous_input(Range range) const;
  [[nodiscard]] std::byte* contiguous_output(Range range) const;

  /// Calls `visit(input, output, start within the range, elements)` for each tensor in the range.
  void for_each(Range range, auto&& visit) const {
    auto index = static_cast<std::size_t>(
        std::upper_bound(ends_.begin(), ends_.end(), range.begin) - ends_.begin());
    for (std::size_t at = range.begin; at < range.end; at = ends_[index++]) {
      const std::size_t offset = (at - (index == 0 ? 0 : ends_[index - 1])) * element_size_;
      const auto* input = static_cast<const std::byte*>(pieces_[index].input);
      auto* output = static_cast<std::byte*>(pieces_[index].output);
      visit(input == nullptr ? nullptr : input + offset,
            output == nullptr ? nullptr : output + offset, at - range.begin,
            std::min(range.end, ends_[index]) - at);
    }
  }

 private:
  std::vector<roundel_piece> pieces_;
  std::vector<std::size_t> ends_;
  std::size_t element_size_;
};

/// The address of that range of the first view, if every view's range is contiguous and directly
/// follows the previous one's. Otherwise null.
const std::byte* joint_input(std::span<const FusedView> views, Range range);
std::byte* joint_output(std::span<const FusedView> views, Range range);

}  // namespace roundel::nccl
