#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace roundel::detail {

/// For a lock that every operation takes and that is seldom contended. Unlike std::mutex, releasing
/// it is a plain store. A waiter soon sleeps, since the holder may need its core.
class SpinLock {
 public:
  bool try_lock() { return !is_held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    for (int tries = 0; !try_lock();) {
      while (is_held_.load(std::memory_order_relaxed)) {
        if (++tries > kMostSpins) std::this_thread::sleep_for(std::chrono::microseconds(1));
      }
    }
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  static constexpr int kMostSpins = 2000;

  std::atomic<bool> is_held_{false};
};

}  // namespace roundel::detail
