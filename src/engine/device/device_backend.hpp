#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "engine/batch_context.hpp"
#include "engine/device/device_group.hpp"
#include "util/log.hpp"

namespace roundel::detail {

/// Keeps the teams of a card, and the tensors that it still works on.
///
/// An operation ends when its jobs are enqueued. The device finishes them later.
class DeviceBackend {
 public:
  DeviceBackend(Network& network, const CardSlot& slot, Config config, const Log& log)
      : slot_(slot), config_(std::move(config)), log_(log), spread_(network) {}

  /// Gives the batch its team. If there can be none, it fails the operations and leaves it null.
  Task begin(Assignment& assignment);
  void end(const Assignment& assignment);
  /// Teams that lack joined ranks would otherwise pile up in the card's memory.
  Task drop_partial_teams() { return drop_teams(false); }
  /// Awaits all jobs, too.
  Task drop_all_teams() { return drop_teams(true); }
  void abandon();

  /// Lets go of what the device has finished with. Throws if the device has failed.
  bool retire();
  /// The same, and it looks for jobs that never finish.
  void tick();

  // Any thread may call these.
  [[nodiscard]] bool in_use() const { return slot_.get() != nullptr; }
  [[nodiscard]] bool busy() const { return flying_ || dropping_; }

 private:
  struct Flight {
    std::uint64_t jobs;
    Time start;
    Subject subject;
    std::vector<std::shared_ptr<void>> owners{};
  };

  struct Known {
    DeviceTeam team;
    /// Whether it has only ever stood in for a set with joined members.
    bool partial = true;
  };

  Task drop_teams(bool all);

  const CardSlot& slot_;
  Config config_;
  const Log& log_;
  Spread spread_;
  /// By ranks. All ranks so drop them in one order.
  std::map<std::vector<int>, Known> teams_;
  int next_team_ = 0;
  std::deque<Flight> flights_;
  Time last_warning_{};
  std::atomic<bool> flying_{false};
  std::atomic<bool> dropping_{false};
};

}  // namespace roundel::detail
