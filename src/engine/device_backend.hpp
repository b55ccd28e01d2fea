#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "engine/batch_context.hpp"
#include "engine/device/device_group.hpp"
#include "transport/network.hpp"
#include "util/log.hpp"

namespace roundel::detail {

/// Owns this rank's DeviceGroups, and keeps tensors alive while the GPU still works on them.
///
/// An operation ends when its jobs are enqueued. The device finishes them later.
class DeviceBackend {
 public:
  DeviceBackend(Network& network, const LazyDeviceContext& lazy_context, Config config,
                const Log& log)
      : lazy_context_(lazy_context),
        config_(std::move(config)),
        log_(log),
        broadcast_allgather_(network) {}

  /// Sets `context.device`. If the group cannot be formed, fails the operations and leaves it null.
  Task begin(BatchContext& context);
  void end(const BatchContext& context);
  /// Drops the groups that were formed without joined ranks. They would pile up in GPU memory.
  Task drop_partial_groups() { return drop_groups(false); }
  /// Also waits for all jobs to finish.
  Task drop_all_groups() { return drop_groups(true); }
  void abandon();

  /// Releases the tensors of finished jobs. Throws if the device has failed.
  bool retire();
  /// Like retire(), and also checks for jobs that never finish.
  void tick();

  // Any thread may call these.
  [[nodiscard]] bool in_use() const { return lazy_context_.get() != nullptr; }
  [[nodiscard]] bool busy() const { return has_pending_ || dropping_; }

 private:
  struct PendingBatch {
    std::uint64_t jobs;
    Time start;
    OpInfo op_info;
    std::vector<std::shared_ptr<void>> owners{};
  };

  struct GroupEntry {
    DeviceGroup group;
    /// Whether it has only been used for process sets in which some members had joined.
    bool partial = true;
  };

  Task drop_groups(bool all);

  const LazyDeviceContext& lazy_context_;
  Config config_;
  const Log& log_;
  BroadcastAllgather broadcast_allgather_;
  /// Keyed by the ranks, so that all ranks drop groups in the same order.
  std::map<std::vector<int>, GroupEntry> groups_;
  int next_group_ = 0;
  std::deque<PendingBatch> pending_batches_;
  Time last_warning_{};
  std::atomic<bool> has_pending_{false};
  std::atomic<bool> dropping_{false};
};

}  // namespace roundel::detail
