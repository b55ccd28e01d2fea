#pragma once

#include <vector>

#include "collectives/adasum.hpp"
#include "collectives/reducescatter.hpp"
#include "engine/batch_context.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// Runs the batches that do arithmetic, as one collective for each dtype in the batch.
class ReduceCollectives {
 public:
  ReduceCollectives(Network& network, PeerStaging& peer_staging, Allreduce& allreduce,
                    Alltoall& alltoall)
      : allreduce_(allreduce),
        reducescatter_(network, peer_staging),
        adasum_(allreduce, alltoall) {}

  Task allreduce(BatchContext context);
  Task reducescatter(BatchContext context);
  Task adasum(BatchContext context);

 private:
  Allreduce& allreduce_;
  Reducescatter reducescatter_;
  Adasum adasum_;
  FusedView fused_;
  std::vector<FusedView> shares_;
};

}  // namespace roundel::detail
