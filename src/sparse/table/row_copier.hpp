#pragma once

#include <array>

#include "sparse/table/kernels.hpp"

namespace roundel::sparse::detail {

/// Batches row copies, so that the kernel can prefetch. They run in order, at the latest in the
/// destructor.
class RowCopier {
 public:
  explicit RowCopier(std::size_t width, CopyKernel kernel = kernels().float32.move)
      : width_(width), kernel_(kernel) {}
  /// For plain copies to the rows from `first` on. If a pass writes more than the cache holds, the
  /// stores bypass the cache, which avoids reading the lines that they overwrite.
  RowCopier(std::size_t width, const RowKernels& format, const float* first,
            std::size_t floats_in_pass)
      : RowCopier(width, format.move) {
    const auto whole_lines =
        (reinterpret_cast<std::uintptr_t>(first) | width * sizeof(float)) % 64 == 0;
    if (whole_lines && floats_in_pass * sizeof(float) > kCachedBytes) kernel_ = format.stream;
  }
  RowCopier(const RowCopier&) = delete;
  RowCopier& operator=(const RowCopier&) = delete;
  ~RowCopier() { flush(); }

  void operator()(float* to, const void* from, float factor = 1, bool adds = false) {
    moves_[count_++] = {to, from, factor, adds};
    if (count_ == moves_.size()) flush();
  }

 private:
  static constexpr std::size_t kCachedBytes = 4 << 20;

  void flush() {
    kernel_(moves_.data(), count_, width_);
    count_ = 0;
  }

  std::size_t width_;
  CopyKernel kernel_;
  std::size_t count_ = 0;
  std::array<RowCopy, 512> moves_;
};

}  // namespace roundel::sparse::detail
