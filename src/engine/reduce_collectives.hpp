#pragma once

#include <vector>

#include "collectives/adasum.hpp"
#include "collectives/reducescatter.hpp"
#include "engine/batch_context.hpp"

namespace roundel::detail {

/// Turns the batches that do arithmetic into collectives, one for each dtype in them.
class Reductions {
 public:
  Reductions(Network& network, Cells& cells, Allreduce& allreduce, Alltoall& alltoall)
      : allreduce_(allreduce), reducescatter_(network, cells), adasum_(allreduce, alltoall) {}

  Task allreduce(Assignment assignment);
  Task reducescatter(Assignment assignment);
  Task adasum(Assignment assignment);

 private:
  Allreduce& allreduce_;
  Reducescatter reducescatter_;
  Adasum adasum_;
  Pieces pieces_;
  std::vector<Pieces> shares_;
};

}  // namespace roundel::detail
