#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace roundel::detail {

/// Lets a rank's threads sleep until there is work: an event count on a futex in shared memory.
///
/// A sleeper calls arm(), checks for work once more, and then calls sleep() with the epoch that
/// arm() returned. A producer publishes its work with a sequentially consistent store, and calls
/// notify(). So either the sleeper sees the work or the producer sees the armed bit. While nobody
/// sleeps, notify() costs one load.
class Notifier {
 public:
  [[nodiscard]] std::uint32_t arm() { return word_.fetch_or(kArmed) | kArmed; }
  void sleep(std::uint32_t epoch, std::chrono::nanoseconds timeout);

  void notify() {
    std::uint32_t word = word_.load();
    // Adding one clears the armed bit and starts a new epoch. If the exchange fails, another thread
    // has done so.
    if ((word & kArmed) != 0 && word_.compare_exchange_strong(word, word + 1)) wake();
  }

 private:
  static constexpr std::uint32_t kArmed = 1;

  void wake();

  std::atomic<std::uint32_t> word_;
};

}  // namespace roundel::detail
