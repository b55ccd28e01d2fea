#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <vector>

#include "engine/operations/registry.hpp"
#include "roundel/stats.hpp"
#include "transport/shm/host.hpp"
#include "util/spin_lock.hpp"

namespace roundel::detail {

/// Keeps this rank's statistics and, while the timeline is on, its events.
class Recorder {
 public:
  explicit Recorder(const Host& host) : host_(host), waited_(host.layout().size()) {}

  // Any thread may call these.
  [[nodiscard]] Stats stats() const;
  [[nodiscard]] bool tracing() const { return tracing_.load(std::memory_order_relaxed); }

  void set_tracing(bool on) { tracing_ = on; }
  void start_batch() { started_ = steady_time(); }
  /// Call this before the operations end.
  void end_batch(const Batch& batch, std::span<Operation* const> operations);
  /// start_batch() and end_batch() for an eager operation. `last` is its latest submission.
  void end_eager(Operation& operation, Arrival last);
  void trace_failure(Operation& operation, const std::string& error);
  /// Records the submission, so that an operation that never ends shows in the timeline too.
  void trace_submission(Operation& operation);

  [[nodiscard]] std::size_t event_count() const { return events_.size(); }
  std::vector<Event> take_events() { return std::exchange(events_, {}); }

 private:
  void record(std::span<Operation* const> operations, auto&& last_of, Time now);
  void count_wait(const Operation& operation);
  Event& add_event(Event::Kind kind, OpInfo op_info, Time begin, Time end);

  const Host& host_;
  // These times are on this host's clock.
  Time started_{};
  /// The waits of different operations overlap, so only time after this is added to the total.
  Time accounted_until_{};
  std::atomic<bool> tracing_{false};
  std::vector<Event> events_;

  mutable SpinLock mutex_;
  std::array<Stats::Totals, static_cast<int>(Collective::Join) + 1> totals_{};
  std::vector<double> waited_;
};

}  // namespace roundel::detail
