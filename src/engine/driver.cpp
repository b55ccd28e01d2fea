#include "engine/driver.hpp"

#include <algorithm>

#include "util/fail.hpp"
#include "util/heap.hpp"
#include "util/thread.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;
using Clock = Driver::Clock;

// A waiting caller spins, then yields, since ranks often outnumber cores, and then sleeps.
constexpr int kUntimedTries = 8;
constexpr auto kSpinTime = 3us;
constexpr auto kYieldTime = 2ms;
/// If a yield takes longer than this, another thread has run on the core.
constexpr auto kLongestEmptyYield = 2us;
/// How long the background thread leaves a submission for its caller to run. A network or a GPU
/// works in parallel with the caller, so it should start soon. Within a host the same cores do the
/// work either way, and each wake-up interrupts them.
constexpr auto kShortGrace = 1ms;
constexpr auto kGraceWithinHost = 8ms;
/// How long after the last call the background thread keeps polling, so that submitting needs no
/// system call.
constexpr auto kLinger = 20ms;
/// How long the background thread spins. It never yields, since it would lose a whole time slice to
/// the compute thread.
constexpr auto kBackgroundSpinTime = 10us;
constexpr auto kLongestSleep = 1s;
constexpr auto kTrimPeriod = 5s;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

/// Network messages cannot wake a sleeping rank, so it polls. This back-off makes a wait at most an
/// eighth longer.
Clock::duration sleep_time(bool must_poll, Clock::duration quiet) {
  return must_poll ? std::clamp<Clock::duration>(quiet / 8, 20us, 20ms) : kLongestSleep;
}

}  // namespace

Driver::Driver(Progress& progress, const Registry& registry, const Host& host)
    : progress_(progress),
      registry_(registry),
      host_(host),
      notifier_(host.segment(host.local_rank()).notifier),
      background_(start_without_signals("roundel", [this] { run_in_background(); })) {}

void Driver::drive(Operation& operation, std::chrono::nanoseconds timeout) {
  if (timeout <= 0ns) {
    // A poll does not count as driving or as waiting: its caller is about to do something else.
    if (try_advance()) wake_sleepers();
    return;
  }
  if (ends_at_once(operation)) return;
  const auto ended = [&] { return operation.ended.load(std::memory_order_acquire); };
  const Clock::time_point start = Clock::now();
  operation.wait_timer.begin_wait(start.time_since_epoch());
  drive_until(ended, start, timeout);
  if (!ended()) operation.wait_timer.time_out(start.time_since_epoch(), steady_time());
}

/// Polls briefly, without reading the clock, since an eager operation often ends that quickly.
bool Driver::ends_at_once(const Operation& operation) {
  if (!try_advance()) return false;
  caller_advanced_.store(true, std::memory_order_relaxed);
  for (int tries = 0; tries < kUntimedTries && !shares_core(); ++tries) {
    if (operation.ended.load(std::memory_order_acquire) || try_advance()) break;
  }
  wake_sleepers();
  return operation.ended.load(std::memory_order_acquire);
}

Clock::duration Driver::quiet_time(Clock::time_point now) {
  if (advanced_.load(std::memory_order_relaxed)) {
    advanced_.store(false, std::memory_order_relaxed);
    last_advance_.store(now, std::memory_order_relaxed);
  }
  return now - last_advance_.load(std::memory_order_relaxed);
}

void Driver::open_timeline(const std::string& path) {
  std::unique_lock lock(mutex_);
  progress_.change_monitor().open_timeline(path);
  advance(std::move(lock));
  notify_submission();
}

void Driver::close_timeline() {
  {
    const std::lock_guard lock(mutex_);
    progress_.change_monitor().close_timeline();
  }
  drive_until([&] { return !progress_.monitor().timeline_is_open() || progress_.finished(); },
              Clock::now(), Time::max());
}

bool Driver::shut_down(std::string_view reason, std::chrono::seconds timeout) {
  {
    const std::lock_guard lock(mutex_);
    if (!progress_.finished()) progress_.leave(reason);
  }
  drive_until([&] { return progress_.finished(); }, Clock::now(), timeout);
  bool orderly = true;
  {
    const std::lock_guard lock(mutex_);
    if (!progress_.finished()) {
      orderly = false;
      progress_.abort(
          ErrorCode::Shutdown,
          fmt::format("the shutdown of rank {} got no answer from the other ranks", host_.rank()),
          -1);
    }
  }
  stop();
  return orderly;
}

void Driver::stop() {
  stopping_ = true;
  notifier_.notify();
  if (background_.joinable()) background_.join();
}

bool Driver::advance(std::unique_lock<SpinLock> lock) {
  if (!lock || !progress_.advance()) return false;
  advanced_.store(true, std::memory_order_relaxed);
  // A sleeping caller may be waiting for this progress. It checks under the lock after arming the
  // notifier.
  if (waiters_ > 0) wake_sleepers();
  return true;
}

template <class Done>
void Driver::drive_until(Done done, Clock::time_point start, std::chrono::nanoseconds timeout) {
  ++waiters_;
  while (!done()) {
    const bool advanced = try_advance();
    if (advanced) caller_advanced_.store(true, std::memory_order_relaxed);
    if (done()) break;
    const Clock::time_point now = Clock::now();
    if (now - start >= timeout) break;
    if (advanced) continue;

    const Clock::duration quiet = quiet_time(now);
    if (quiet < kSpinTime && !shares_core()) {
      relax();
    } else if (quiet < kYieldTime) {
      std::this_thread::yield();
      shares_core_.store(Clock::now() - now > kLongestEmptyYield, std::memory_order_relaxed);
    } else {
      sleep_until_notified(
          done, std::min(sleep_time(progress_.must_poll(), quiet), timeout - (now - start)), true);
    }
  }
  --waiters_;
  // Wake a sleeper, so that the work which this thread leaves is not delayed until its timeout.
  wake_sleepers();
}

template <class Done>
void Driver::sleep_until_notified(Done done, Clock::duration timeout, bool wake_on_submission) {
  if (wake_on_submission) ++deep_sleepers_;
  const std::uint32_t epoch = notifier_.arm();
  if (!advance(std::unique_lock(mutex_)) && !done()) notifier_.sleep(epoch, timeout);
  if (wake_on_submission) --deep_sleepers_;
}

void Driver::run_in_background() {
  Clock::time_point last_call{};
  bool was_dormant = true;
  while (!stopping_ && !progress_.finished()) {
    const Clock::time_point now = Clock::now();
    const Clock::duration grace = progress_.works_elsewhere() ? kShortGrace : kGraceWithinHost;
    const Clock::duration until_tick = run_timers(now);
    const bool caller_drove = caller_advanced_.exchange(false, std::memory_order_relaxed);
    if (submitted_.exchange(false, std::memory_order_relaxed) || caller_drove) last_call = now;
    const bool dormant = now - last_call > kLinger;
    const bool just_woken = std::exchange(was_dormant, dormant) && !dormant;

    if (!dormant && (caller_drove || just_woken || waiters_ > 0)) {
      std::this_thread::sleep_for(grace);
      continue;
    }
    drive_in_background();
    if (!dormant && registry_.empty()) {
      // A plain sleep, not one on the notifier, so that other ranks need no system call to send
      // their requests.
      std::this_thread::sleep_for(grace);
      continue;
    }
    const Clock::duration quiet = quiet_time(Clock::now());
    const Clock::duration timeout = std::min(sleep_time(progress_.must_poll(), quiet), until_tick);
    sleep_until_notified([&] { return stopping_.load(); },
                         dormant ? timeout : std::min<Clock::duration>(timeout, grace), dormant);
  }
}

/// Runs the periodic work that is due, and returns the time until the next tick.
Clock::duration Driver::run_timers(Clock::time_point now) {
  if (now - last_trim_ > kTrimPeriod) {
    if (host_.arena()) host_.arena()->trim();
    trim_heap();
    last_trim_ = now;
  }
  const Clock::duration period = progress_.monitor().period();
  if (now - last_tick_ >= period) {
    last_tick_ = now;
    progress_.request_tick();
  }
  // If another thread holds the lock, that thread runs the tick.
  if (progress_.tick_due()) try_advance();
  return last_tick_ + period - now;
}

void Driver::drive_in_background() {
  while (waiters_ == 0 && !stopping_) {
    if (try_advance()) {
      run_timers(Clock::now());
      continue;
    }
    if (registry_.empty() || quiet_time(Clock::now()) > kBackgroundSpinTime) return;
    relax();
  }
}

}  // namespace roundel::detail
