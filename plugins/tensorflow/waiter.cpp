#include "waiter.hpp"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace roundel::tensorflow {
namespace {

using namespace std::chrono_literals;

// The thread waits for the oldest operation, and polls the others this often.
constexpr std::chrono::microseconds kShortestPause = 50us;
constexpr std::chrono::microseconds kLongestPause = 5ms;

class Waiter {
 public:
  Waiter() {
    std::thread([this] { run(); }).detach();
  }

  void add(PendingOpPtr pending_op, std::function<void()> finish) {
    const std::lock_guard lock(mutex_);
    added_.push_back({std::move(pending_op), std::move(finish)});
    wake_.notify_one();
  }

 private:
  struct Wait {
    PendingOpPtr pending_op;
    std::function<void()> finish;
  };

  [[noreturn]] void run() {
    std::list<Wait> waits;
    for (auto pause = kShortestPause;; pause = std::min(pause + pause / 8, kLongestPause)) {
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [&] { return !waits.empty() || !added_.empty(); });
        if (!added_.empty()) pause = kShortestPause;
        waits.splice(waits.end(), added_);
      }
      std::ignore = waits.front().pending_op->ends_within(pause);
      waits.remove_if([](Wait& wait) {
        if (!wait.pending_op->ended()) return false;
        wait.pending_op.reset();
        wait.finish();
        return true;
      });
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Wait> added_;
};

}  // namespace

void when_ended(PendingOpPtr pending_op, std::function<void()> finish) {
  static auto& waiter = *new Waiter;
  waiter.add(std::move(pending_op), std::move(finish));
}

}  // namespace roundel::tensorflow
