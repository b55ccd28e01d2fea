#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "engine/progress.hpp"

namespace roundel::detail {

/// Decides which thread runs Progress, and how that thread waits.
///
/// A caller that waits runs the engine itself, so a blocking collective needs no hand-off between
/// threads. The background thread runs only the work that callers have left for a moment, so a
/// burst of submissions wakes no thread and can be fused.
class Driver {
 public:
  using Clock = std::chrono::steady_clock;

  Driver(Progress& progress, const Registry& registry, const Host& host);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() { stop(); }

  /// Call after adding to the registry.
  void notify_submission() {
    submitted_.store(true, std::memory_order_relaxed);
    wake_sleepers();
  }

  /// Runs Progress until the operation ends or the timeout expires. A zero timeout only polls.
  void drive(Operation& operation, std::chrono::nanoseconds timeout);
  /// Takes part in an orderly shutdown, and stops. Returns false if the other ranks did not answer
  /// in time.
  bool shut_down(std::string_view reason, std::chrono::seconds timeout);
  // Only rank 0 calls these.
  void open_timeline(const std::string& path);
  /// Returns when all ranks' events are in the file.
  void close_timeline();

 private:
  template <class Done>
  void drive_until(Done done, Clock::time_point start, std::chrono::nanoseconds timeout);
  bool ends_at_once(const Operation& operation);
  [[nodiscard]] bool shares_core() const { return shares_core_.load(std::memory_order_relaxed); }
  Clock::duration quiet_time(Clock::time_point now);
  bool advance(std::unique_lock<SpinLock> lock);
  bool try_advance() { return advance(std::unique_lock(mutex_, std::try_to_lock)); }
  template <class Done>
  void sleep_until_notified(Done done, Clock::duration timeout, bool wake_on_submission);
  void run_in_background();
  Clock::duration run_timers(Clock::time_point now);
  void drive_in_background();
  void wake_sleepers() {
    if (deep_sleepers_ > 0) notifier_.notify();
  }
  void stop();

  Progress& progress_;
  const Registry& registry_;
  const Host& host_;
  Notifier& notifier_;

  /// Held while Progress runs.
  SpinLock mutex_;
  /// Whether Progress has advanced since `last_advance_`. Reading the clock each time is too slow.
  std::atomic<bool> advanced_{false};
  std::atomic<Clock::time_point> last_advance_{};
  /// Whether the last yield let another thread run. Spinning would then delay the awaited rank.
  std::atomic<bool> shares_core_{false};
  /// How many callers are inside drive().
  std::atomic<int> waiters_{0};
  /// How many threads will not check for submissions unless they are woken.
  std::atomic<int> deep_sleepers_{0};
  // Whether these happened since the background thread last looked.
  std::atomic<bool> submitted_{false};
  std::atomic<bool> caller_advanced_{false};
  std::atomic<bool> stopping_{false};
  // Only the background thread uses these.
  Clock::time_point last_tick_ = Clock::now();
  Clock::time_point last_trim_ = last_tick_;
  std::thread background_;
};

}  // namespace roundel::detail
