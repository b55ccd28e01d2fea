#include "transport/bootstrap/store_server.hpp"

#include <poll.h>

#include <list>
#include <map>
#include <sstream>
#include <vector>

#include "os/random_word.hpp"
#include "transport/bootstrap/pmi_server.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::detail {
namespace {

constexpr int kPollMilliseconds = 100;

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
    unidentified_.clear();
    serve();
  }

 private:
  /// Returns the ranks that have sent something, or have left.
  std::vector<int> wait_for_input(int milliseconds) {
    std::vector<pollfd> all;
    all.reserve(ranks_.size() + unidentified_.size() + 1);
    for (const Connection& rank : ranks_) all.push_back({rank.descriptor(), POLLIN, 0});
    for (const Connection& client : unidentified_) all.push_back({client.descriptor(), POLLIN, 0});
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

  void wait_for_ranks() {
    for (RendezvousTimer timer(options_.size, options_.times, options_.hint);
         !absent_ranks().empty();) {
      timer.check(absent_ranks());
      // A rank that leaves now may be started again.
      for (const int rank : wait_for_input(kPollMilliseconds)) ranks_[rank].next_line();
      while (is_readable(listener_.number()))
        unidentified_.push_back(Connection::accept_from(listener_));
      for (Connection& client : unidentified_) {
        if (const auto line = client.next_line()) admit(std::exchange(client, {}), *line);
      }
      unidentified_.remove_if([](const Connection& client) { return !client.is_open(); });
    }
  }

  void admit(Connection client, const std::string& line) {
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
      client.send(
          fmt::format("error this process was started as rank {} of {}, but rank 0's job has {} "
                      "ranks: give all the same WORLD_SIZE\n",
                      rank, size, options_.size));
    } else if (ranks_[rank].is_open()) {
      client.send(fmt::format("error {}\n", describe_second_process(rank)));
    } else {
      ranks_[rank] = std::move(client);
      machines_[rank] = machine;
    }
  }

  void tell_all(const std::string& line) {
    for (Connection& rank : ranks_) rank.send(line + "\n");
  }

  void serve() {
    PmiServer pmi(machines_, random_word(),
                  [&](int rank, const std::string& line) { ranks_[rank].send(line + "\n"); });
    std::map<std::string, int> local_sizes;
    for (const std::string& machine : machines_) ++local_sizes[machine];
    for (int rank = 0; rank < options_.size; ++rank) {
      ranks_[rank].send(fmt::format("joined {}\n", local_sizes[machines_[rank]]));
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
  std::list<Connection> unidentified_;
};

}  // namespace

void start_store_server(Descriptor listener, StoreOptions options) {
  start_without_signals("roundel-store", [server = StoreServer(std::move(listener),
                                                               std::move(options))]() mutable {
    server.run();
  }).detach();
}

}  // namespace roundel::detail
