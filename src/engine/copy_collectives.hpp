#pragma once

#include <vector>

#include "collectives/alltoall.hpp"
#include "collectives/broadcast_allgather.hpp"
#include "engine/batch_context.hpp"

namespace roundel::detail {

/// Turns the batches that only move bytes into collectives.
class Movements {
 public:
  Movements(Network& network, Alltoall& alltoall) : spread_(network), alltoall_(alltoall) {}

  Task broadcast(const Assignment& assignment);
  Task allgather(const Assignment& assignment);
  Task alltoall(const Assignment& assignment);

 private:
  Task spread(const Assignment& assignment);
  void add_to_allgather(const Team& team, Operation& operation, std::span<const std::int64_t> rows);
  void add_to_alltoall(const Assignment& assignment, Operation& operation,
                       std::span<const std::int64_t> rows);

  Spread spread_;
  Alltoall& alltoall_;
  std::vector<Spread::Source> sources_;
  std::vector<Pieces> outgoing_;
  std::vector<Pieces> incoming_;
};

}  // namespace roundel::detail
