#pragma once

#include <span>
#include <vector>

#include "collectives/allreduce.hpp"
#include "collectives/alltoall.hpp"
#include "kernels/gram.hpp"

namespace roundel::detail {

/// Adasum is a sum with one weight for each rank, and the weights follow from the dot products of
/// the ranks' tensors. So it takes two passes for any number of ranks, and no copy of a tensor.
class Adasum {
 public:
  struct Operand {
    const std::byte* input;
    std::byte* output;
    std::size_t bytes;
    DType dtype;
    Compression compression;
    double scale;
    bool in_arena;
  };

  Adasum(Allreduce& allreduce, Alltoall& alltoall) : allreduce_(allreduce), alltoall_(alltoall) {}

  /// `members` are the job ranks that Adasum pairs up. Those that are not in `group` count as
  /// zeros.
  Task run(ActiveGroup& group, std::span<const int> members, Operand operand);

 private:
  Task find_products(ActiveGroup& group, std::span<const int> members, Operand operand);

  Allreduce& allreduce_;
  Alltoall& alltoall_;
  Gram gram_;
  std::vector<std::byte> window_;
  std::vector<FusedView> outgoing_;
  std::vector<FusedView> incoming_;
  std::vector<const std::byte*> vectors_;
  FusedView fused_;
};

}  // namespace roundel::detail
