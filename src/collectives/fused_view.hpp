#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/codec.hpp"
#include "util/range.hpp"

namespace roundel::detail {

/// The tensors of a batch, seen as one array without being packed into one.
class FusedView {
 public:
  /// The part of one tensor that lies in some range.
  struct Span {
    std::size_t tensor = 0;
    /// In bytes, from the tensor's start.
    std::size_t offset = 0;
    /// In elements, from the batch's start.
    std::size_t position = 0;
    std::size_t elements = 0;
  };

  struct Tensor {
    const std::byte* input;
    std::byte* output;
    std::size_t end;
  };

  void reset(const Codec& codec = {}) {
    codec_ = codec;
    tensors_.clear();
  }
  void add(const void* input, void* output, std::size_t bytes) {
    if (bytes == 0) return;
    tensors_.push_back({static_cast<const std::byte*>(input), static_cast<std::byte*>(output),
                        all().end + bytes / codec_.stored_size()});
  }

  [[nodiscard]] const Codec& codec() const { return codec_; }
  /// The size of an element in transit, after any compression.
  [[nodiscard]] std::size_t element_size() const { return codec_.wire_size(); }
  /// If true, the elements can be accessed only through read() and write(), which convert them.
  [[nodiscard]] bool compressed() const { return codec_.compresses(); }
  [[nodiscard]] Range all() const { return {0, tensors_.empty() ? 0 : tensors_.back().end}; }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::byte* input(const Span& span) const {
    return tensors_[span.tensor].input + span.offset;
  }
  [[nodiscard]] std::byte* output(const Span& span) const {
    return tensors_[span.tensor].output + span.offset;
  }

  void for_each(Range range, auto&& visit) const {
    const auto first = std::partition_point(tensors_.begin(), tensors_.end(),
                                            [&](const Tensor& t) { return t.end <= range.begin; });
    auto index = static_cast<std::size_t>(first - tensors_.begin());
    for (std::size_t position = range.begin; position < range.end; ++index) {
      const std::size_t start = index == 0 ? 0 : tensors_[index - 1].end;
      const std::size_t stop = std::min(range.end, tensors_[index].end);
      visit(Span{index, (position - start) * codec_.stored_size(), position, stop - position});
      position = stop;
    }
  }

  /// Copies a range of the inputs to `to`.
  void read(Range range, std::byte* to) const;
  /// Like read(), for a destination that other cores will only read.
  void publish(Range range, std::byte* to) const;
  /// Copies from `from` to the span's output.
  void copy_out(const Span& span, const std::byte* from) const;
  /// Copies from `from` to a range of the outputs. A null output is skipped.
  void write(Range range, const std::byte* from) const;
  /// Does write(leaving, room) and then read(coming, room), in one pass. The ranges must not
  /// overlap, and no output may be null.
  void swap_copy(Range leaving, Range coming, std::byte* room) const;

 private:
  Codec codec_;
  std::vector<Tensor> tensors_;
};

}  // namespace roundel::detail
