#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/copy_collectives.hpp"
#include "engine/device_backend.hpp"
#include "engine/reduce_collectives.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// Runs batches, one at a time. Every batch of the decision log must be passed to run() or skip().
class Executor {
 public:
  Executor(Network& network, const Host& host, DeviceBackend& device);

  /// `operations` are the batch's entries. Both must outlive the task.
  Task run(const Batch& batch, std::span<Operation* const> operations);
  /// Call this for a batch in which this rank takes no part.
  void skip(const Batch& batch);

  /// Call this when the running task will never be finished. `running` are its operations.
  void abandon(std::span<Operation* const> running);

 private:
  /// A process set's scope, and those of its members that have joined.
  using GroupKey = std::pair<std::string, std::vector<int>>;

  struct CachedGroup {
    std::vector<int> members;
    ActiveGroup group;
  };

  bool advance_to(const Batch& batch);
  std::shared_ptr<CachedGroup> group_for_key();
  Task change_group(const Batch& batch, std::span<Operation* const> operations);
  Task dispatch(const Batch& batch, std::span<Operation* const> operations);
  Task on_device(BatchContext context);
  Task carry_out(const BatchContext& context);

  Network& network_;
  const Host& host_;
  DeviceBackend& device_;
  PeerStaging peer_staging_;
  Allreduce allreduce_;
  Alltoall alltoall_;
  ReduceCollectives reduce_collectives_;
  CopyCollectives copy_collectives_;

  // The latest batch of the log.
  std::uint64_t batch_index_ = 0;
  GroupKey group_key_;
  std::map<GroupKey, std::shared_ptr<CachedGroup>> group_cache_;
  /// The group of the latest batch that this rank ran.
  std::shared_ptr<CachedGroup> cached_group_;
};

}  // namespace roundel::detail
