#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace roundel::detail {

/// Lets a rank's threads sleep until there is news. It lives in shared memory.
///
/// A sleeper arms, looks for news once more, and sleeps on its ticket. A ringer publishes the news
/// with a sequentially consistent store, and rings. So either the sleeper sees the news or the
/// ringer sees the mark; and while nobody sleeps, ringing costs one load.
class Notifier {
 public:
  [[nodiscard]] std::uint32_t arm() { return word_.fetch_or(kArmed) | kArmed; }
  void sleep(std::uint32_t epoch, std::chrono::nanoseconds timeout);

  void notify() {
    std::uint32_t word = word_.load();
    // Adding one clears the mark and outdates every ticket. Whoever loses the race need do nothing.
    if ((word & kArmed) != 0 && word_.compare_exchange_strong(word, word + 1)) wake();
  }

 private:
  static constexpr std::uint32_t kArmed = 1;

  void wake();

  std::atomic<std::uint32_t> word_;
};

}  // namespace roundel::detail
