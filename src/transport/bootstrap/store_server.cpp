#include "transport/bootstrap/store_server.hpp"

#include <poll.h>

#include <algorithm>
#include <cstdio>
#include <list>
#include <map>
#include <random>
#include <sstream>
#include <vector>

#include <fmt/ranges.h>

#include "os/socket.hpp"
#include "transport/bootstrap/pmi_server.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::detail {
namespace {

constexpr int kPollMilliseconds = 100;
constexpr std::size_t kMostListed = 16;
/// For the program's own files, beside one connection for each rank.
constexpr std::size_t kSpareDescriptors = 256;

class StoreServer {
 public:
  StoreServer(Descriptor listener, StoreOptions options)
      : listener_(std::move(listener)),
        options_(std::move(options)),
        ranks_(options_.size),
        machines_(options_.size) {}

  void run() {
    try {
      wait_for_ranks();
    } catch (const Error& error) {
      listener_.close();
      return tell_all(fmt::format("error {}", error.what()));
    }
    listener_.close();
    strangers_.clear();
    serve();
  }

 private:
  /// Returns the ranks that have sent something, or have left.
  std::vector<int> wait_for_input(int milliseconds) {
    std::vector<pollfd> all;
    all.reserve(ranks_.size() + strangers_.size() + 1);
    for (const Connection& rank : ranks_) all.push_back({rank.descriptor(), POLLIN, 0});
    for (const Connection& stranger : strangers_) all.push_back({stranger.descriptor(), POLLIN, 0});
    all.push_back({listener_.number(), POLLIN, 0});
    poll(all.data(), all.size(), milliseconds);
    std::vector<int> active;
    for (int rank = 0; rank < options_.size; ++rank) {
      if (all[rank].revents != 0) active.push_back(rank);
    }
    return active;
  }

  [[nodiscard]] std::vector<int> absent_ranks() const {
    std::vector<int> absent;
    for (int rank = 0; rank < options_.size; ++rank) {
      if (!ranks_[rank].is_open()) absent.push_back(rank);
    }
    return absent;
  }

  [[nodiscard]] std::string describe_absence(Time waited) const {
    std::vector<int> absent = absent_ranks();
    const std::size_t count = absent.size();
    absent.resize(std::min(count, kMostListed));
    return fmt::format("{} {}{} of {} {} not come to init() in {}", count == 1 ? "rank" : "ranks",
                       fmt::join(absent, ", "),
                       count > kMostListed ? fmt::format(" and {} more", count - kMostListed) : "",
                       options_.size, count == 1 ? "has" : "have", format_time(waited));
  }

  void wait_for_ranks() {
    const auto [timeout, warning_period] = options_.times;
    const Time start = steady_time();
    Time next_warning = warning_period;
    while (!absent_ranks().empty()) {
      const Time waited = steady_time() - start;
      if (timeout > Time::zero() && waited > timeout) {
        fail(ErrorCode::System, "{}. {}", describe_absence(timeout), options_.hint);
      }
      if (warning_period > Time::zero() && waited > next_warning) {
        static_cast<void>(
            std::fprintf(stderr, "roundel: warning: %s\n", describe_absence(next_warning).c_str()));
        next_warning += warning_period;
      }
      // A rank that leaves now may be started again.
      for (const int rank : wait_for_input(kPollMilliseconds)) ranks_[rank].next_line();
      while (is_readable(listener_.number()))
        strangers_.push_back(Connection::accept_from(listener_));
      for (Connection& stranger : strangers_) {
        if (const auto line = stranger.next_line()) admit(std::exchange(stranger, {}), *line);
      }
      strangers_.remove_if([](const Connection& stranger) { return !stranger.is_open(); });
    }
  }

  void admit(Connection stranger, const std::string& line) {
    std::string greeting;
    std::string job;
    std::string machine;
    int rank = 0;
    int size = 0;
    std::istringstream words(line);
    if (!(words >> greeting >> job >> rank >> size >> machine) || greeting != kStoreGreeting ||
        job != options_.job)
      return;
    if (size != options_.size || rank < 0 || rank >= size) {
      stranger.send(
          fmt::format("error this process was started as rank {} of {}, but rank 0's job has {} "
                      "ranks: give all the same WORLD_SIZE\n",
                      rank, size, options_.size));
    } else if (ranks_[rank].is_open()) {
      stranger.send(
          fmt::format("error two processes were started as rank {}: give each its own RANK, and "
                      "each job its own MASTER_PORT\n",
                      rank));
    } else {
      ranks_[rank] = std::move(stranger);
      machines_[rank] = machine;
    }
  }

  void tell_all(const std::string& line) {
    for (Connection& rank : ranks_) rank.send(line + "\n");
  }

  void serve() {
    std::map<std::string, int> numbers;
    std::vector<int> hosts;
    hosts.reserve(machines_.size());
    for (const std::string& machine : machines_) {
      hosts.push_back(numbers.emplace(machine, static_cast<int>(numbers.size())).first->second);
    }
    PmiServer pmi(hosts, "roundel_" + random_word(),
                  [&](int rank, const std::string& line) { ranks_[rank].send(line + "\n"); });
    std::vector<int> local_sizes(numbers.size());
    for (const int host : hosts) ++local_sizes[host];
    for (int rank = 0; rank < options_.size; ++rank) {
      ranks_[rank].send(fmt::format("joined {}\n", local_sizes[hosts[rank]]));
    }
    bool has_lost_one = false;
    for (int present = options_.size; present > 0;) {
      for (const int rank : wait_for_input(-1)) {
        while (const auto line = ranks_[rank].next_line()) pmi.take(rank, *line);
        if (ranks_[rank].is_open()) continue;
        --present;
        if (!pmi.is_gone(rank) && !std::exchange(has_lost_one, true))
          tell_all(fmt::format("lost {}", rank));
        pmi.remove(rank);
      }
    }
  }

  Descriptor listener_;
  StoreOptions options_;
  std::vector<Connection> ranks_;
  std::vector<std::string> machines_;
  /// Connections that have not said who they are yet.
  std::list<Connection> strangers_;
};

}  // namespace

std::string random_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

void start_store_server(Descriptor listener, StoreOptions options) {
  allow_descriptors(options.size + kSpareDescriptors, fmt::format("rank 0 of {}", options.size));
  start_without_signals("roundel-store", [server = StoreServer(std::move(listener),
                                                               std::move(options))]() mutable {
    server.run();
  }).detach();
}

}  // namespace roundel::detail
