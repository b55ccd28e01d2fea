#include "transport/bootstrap/torch_pmi.hpp"

#include <cstdio>

#include "transport/bootstrap/rendezvous_wait.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::detail {
namespace {

constexpr Time kBeatPeriod = std::chrono::seconds(2);

class TorchPmi {
 public:
  TorchPmi(Connection relay, TorchStore store, PmiJob job, int rank, Time peer_timeout)
      : relay_(std::move(relay)),
        store_(std::move(store)),
        job_(std::move(job)),
        rank_(rank),
        peer_timeout_(peer_timeout) {}

  void run() try {
    while (relay_.is_open()) {
      await({relay_.descriptor()}, last_beat_ + kBeatPeriod - steady_time());
      while (const auto request = relay_.next_line()) {
        if (is_pmi_barrier(*request)) barrier();
        relay_.send(pmi_reply(*request, job_, store_) + "\n");
        if (pmi_field(*request, "cmd") == "finalize") return;
      }
      beat();
    }
  } catch (const Error& error) {
    static_cast<void>(
        std::fprintf(stderr, "roundel: error: torchrun's store has gone: %s\n", error.what()));
  }

 private:
  /// It ends early if a rank is lost.
  void barrier() {
    const std::string key = fmt::format("barrier {}", barriers_++);
    const Deadline wait;
    for (auto count = store_.add(key, 1); count < job_.size && !lost_; count = store_.add(key, 0)) {
      wait.pause();
      beat();
    }
  }

  // The store does not report disconnects, so each rank watches the next rank's heartbeat counter.
  // Silence is measured in beats, not seconds, so time that the job spent suspended does not count.
  void beat() {
    if (steady_time() < last_beat_ + kBeatPeriod) return;
    store_.add(fmt::format("alive {}", rank_), 1);
    last_beat_ = steady_time();
    if (lost_) return;
    const int next = (rank_ + 1) % job_.size;
    const std::int64_t beats = store_.add(fmt::format("alive {}", next), 0);
    silence_ = beats == std::exchange(beats_of_next_, beats) ? silence_ + kBeatPeriod : Time();
    lost_ = store_.get("lost");
    if (!lost_ && peer_timeout_ > Time::zero() && silence_ > peer_timeout_ + kBeatPeriod) {
      lost_ = std::to_string(next);
      store_.set("lost", *lost_);
    }
    if (lost_) relay_.send(fmt::format("lost {}\n", *lost_));
  }

  Connection relay_;
  TorchStore store_;
  PmiJob job_;
  int rank_;
  Time peer_timeout_;
  Time last_beat_ = steady_time();
  std::int64_t beats_of_next_ = 0;
  Time silence_{};
  int barriers_ = 0;
  std::optional<std::string> lost_;
};

}  // namespace

Connection serve_pmi_from(TorchStore store, PmiJob job, int rank, Time peer_timeout) {
  auto [ours, theirs] = socket_pair();
  TorchPmi server(Connection(std::move(ours)), std::move(store), std::move(job), rank,
                  peer_timeout);
  start_without_signals("roundel-store", [server = std::move(server)]() mutable {
    server.run();
  }).detach();
  return Connection(std::move(theirs));
}

}  // namespace roundel::detail
