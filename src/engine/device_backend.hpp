#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "transport/network.hpp"
#include "engine/batch_context.hpp"
#include "engine/device/device_group.hpp"
#include "util/log.hpp"

namespace roundel::detail {

/// Keeps the groups of a GPU, and the tensors that it still works on.
///
/// An operation ends when its jobs are enqueued. The device finishes them later.
class DeviceBackend {
 public:
  DeviceBackend(Network& network, const LazyDeviceContext& lazy_context, Config config, const Log& log)
      : lazy_context_(lazy_context), config_(std::move(config)), log_(log), broadcast_allgather_(network) {}

  /// Gives the batch its group. If there can be none, it fails the operations and leaves it null.
  Task begin(BatchContext& context);
  void end(const BatchContext& context);
  /// Groups that lack joined ranks would otherwise pile up in the GPU's memory.
  Task drop_partial_groups() { return drop_groups(false); }
  /// Awaits all jobs, too.
  Task drop_all_groups() { return drop_groups(true); }
  void abandon();

  /// Lets go of what the device has finished with. Throws if the device has failed.
  bool retire();
  /// The same, and it looks for jobs that never finish.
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
    /// Whether it has only ever stood in for a set with joined members.
    bool partial = true;
  };

  Task drop_groups(bool all);

  const LazyDeviceContext& lazy_context_;
  Config config_;
  const Log& log_;
  BroadcastAllgather broadcast_allgather_;
  /// By ranks. All ranks so drop them in one order.
  std::map<std::vector<int>, GroupEntry> groups_;
  int next_group_ = 0;
  std::deque<PendingBatch> pending_batches_;
  Time last_warning_{};
  std::atomic<bool> has_pending_{false};
  std::atomic<bool> dropping_{false};
};

}  // namespace roundel::detail
