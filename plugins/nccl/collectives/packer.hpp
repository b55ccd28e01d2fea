#pragma once

#include <vector>

#include "nccl/collectives/fused_view.hpp"
#include "nccl/kernels/kernels.hpp"

namespace roundel::nccl {

/// Collects copies, and then runs them in as few kernel launches as possible.
class Packer {
 public:
  explicit Packer(Conversion conversion = {});

  /// Whether it copies the bits unchanged, with no cast or scaling.
  [[nodiscard]] bool only_copies() const { return conversion_.from == DType::UInt8; }

  void gather(const FusedView& fused, Range range, std::byte* to);
  void scatter(const std::byte* from, const FusedView& fused, Range range);
  void move(const std::byte* from, std::byte* to, std::size_t elements);
  void launch_in(cudaStream_t stream);

 private:
  template <class Arguments>
  void launch_some(std::size_t first, cudaStream_t stream) const;

  Conversion conversion_;
  std::size_t from_size_;
  std::size_t to_size_;
  std::vector<CopyRange> copy_ranges_;
};

}  // namespace roundel::nccl
