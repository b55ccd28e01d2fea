#pragma once

#include <vector>

#include "collectives/alltoall.hpp"
#include "collectives/broadcast_allgather.hpp"
#include "engine/batch_context.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// Allocates a GPU batch's outputs with the caller's allocator. If that fails for an operation, it
/// fails on this rank alone, and still sends its input.
Task allocate_callers_outputs(BatchContext context);

/// Runs the batches that only copy bytes: broadcast, allgather and alltoall.
class CopyCollectives {
 public:
  CopyCollectives(Network& network, Alltoall& alltoall)
      : broadcast_allgather_(network), alltoall_(alltoall) {}

  Task broadcast(const BatchContext& context);
  Task allgather(const BatchContext& context);
  Task alltoall(const BatchContext& context);

 private:
  Task broadcast_allgather(const BatchContext& context);
  void add_to_allgather(const BatchContext& context, std::size_t entry);
  void add_to_alltoall(const BatchContext& context, std::size_t entry);

  BroadcastAllgather broadcast_allgather_;
  Alltoall& alltoall_;
  std::vector<BroadcastAllgather::Source> sources_;
  std::vector<FusedView> outgoing_;
  std::vector<FusedView> incoming_;
};

}  // namespace roundel::detail
