// usage: simulate_protocol [--max-ranks N]
//
// Runs one Negotiator for each of 8 to 4096 simulated ranks through a step of named allreduces, and
// prints the busiest rank's control work as JSON. Fails if that grows faster than log N.
// The protocol's code is real. Clocks and links are simulated, and no tensor or heartbeat moves.

#include <algorithm>
#include <bit>
#include <charconv>
#include <ctime>
#include <deque>
#include <iostream>
#include <random>
#include <set>
#include <span>
#include <unordered_map>

#include <boost/json.hpp>

#include "protocol/negotiator.hpp"
#include "util/config.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kFewestRanks = 8;
constexpr unsigned kMostRanks = 4096;
constexpr int kOperations = 161;  // As many as ResNet-50 has gradients.
constexpr unsigned kSeed = 1;

// In each tick a rank handles all messages that have arrived, and then sends once. Operations
// become ready one after another, as in a backward pass, and each rank submits each one after a
// random delay. They are many ticks apart, so few share a message: this is close to the worst case.
constexpr Time kTick = 10us;
constexpr int kTicksBetweenOperations = 20;
constexpr int kMostTicksLate = 100;
constexpr int kTicksWithinHost = 1;
constexpr int kTicksBetweenHosts = 5;
/// Timestamps take more bytes on the wire the longer a machine has been up.
constexpr Time kUptime = 24h;

/// The criterion: at every N, a count is at most its value at 8 ranks times log N / log 8. Chance
/// decides which ready requests share a message, so a tenth more is let through.
constexpr double growth_limit(unsigned ranks) {
  return 1.1 * std::countr_zero(ranks) / std::countr_zero(kFewestRanks);
}

/// A flat coordinator does for N - 1 ranks what it does for 7, and so fails at every larger N.
constexpr bool criterion_rejects_flat_coordinator() {
  for (unsigned ranks = 2 * kFewestRanks; ranks <= kMostRanks; ranks *= 2) {
    if ((ranks - 1.0) / (kFewestRanks - 1) <= growth_limit(ranks)) return false;
  }
  return true;
}
static_assert(criterion_rejects_flat_coordinator());

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) fail(ErrorCode::System, format, std::forward<Args>(args)...);
}

double thread_microseconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) * 1e6 + static_cast<double>(now.tv_nsec) / 1e3;
}

/// Counts of what a rank sent plus what it received.
struct Traffic {
  std::size_t messages = 0;
  std::size_t bytes = 0;

  void count(std::string_view message) {
    ++messages;
    bytes += message.size();
  }
  bool operator==(const Traffic&) const = default;
};

/// A rank's own submission of operation `index`, or message `index` from another.
struct Input {
  int tick;
  int from;
  int to;
  int index;
};

class Step {
 public:
  explicit Step(const Layout& layout) : layout_(layout), tree_(layout) {
    for (int index = 0; index < kOperations; ++index) {
      const Signature signature{{Collective::Allreduce, ReduceOp::Average},
                                {{DType::Float32, {256, 512}}}};
      ready_requests_.push_back({fmt::format("gradient.layer{}.weight", index), signature});
      index_of_[ready_requests_.back().key] = index;
    }
    // NOLINTNEXTLINE(bugprone-random-generator-seed): the counts must repeat
    std::mt19937 random(kSeed);
    for (int rank = 0; rank < layout.size(); ++rank) {
      ranks_.emplace_back(tree_, rank);
      for (int index = 0; index < kOperations; ++index) {
        const auto late = static_cast<int>(random() % kMostTicksLate);
        schedule({index * kTicksBetweenOperations + late, rank, rank, index});
      }
    }
  }

  /// Throws unless every rank takes every decision once, in one order, and none too early.
  void run() {
    // NOLINTNEXTLINE(modernize-loop-convert): the calendar grows meanwhile
    for (std::size_t tick = 0; tick < calendar_.size(); ++tick) {
      const std::vector<Input> inputs = std::move(calendar_[tick]);
      for (const Input& input : inputs) deliver(input);
      for (const Input& input : inputs) speak(input.to, input.tick);
    }
    require(std::set(order_.begin(), order_.end()).size() == kOperations,
            "some operation was never decided");
    for (int rank = 0; rank < tree_.size(); ++rank) {
      const Rank& self = ranks_[rank];
      require(self.decided == kOperations, "rank {} took {} decisions", rank, self.decided);
      require(self.negotiator.pending_count() == 0, "rank {} still has open ballots", rank);
    }
  }

  [[nodiscard]] const Traffic& traffic(int rank) const { return ranks_[rank].traffic; }

  [[nodiscard]] int busiest_by(std::size_t Traffic::* count) const {
    int busiest = 0;
    for (int rank = 1; rank < tree_.size(); ++rank) {
      if (traffic(rank).*count > traffic(busiest).*count) busiest = rank;
    }
    return busiest;
  }

  /// The most links between a rank and rank 0.
  [[nodiscard]] int depth() const {
    int depth = 0;
    for (int rank = tree_.subtree(0).back(); rank != 0; rank = tree_.parent(rank)) ++depth;
    return depth;
  }

  /// The median CPU time of a rank's step, replayed alone. In the simulation itself thousands of
  /// ranks share one cache, and reading the clock would cost more than most calls.
  [[nodiscard]] double cpu_microseconds(int rank) const {
    constexpr int kReplays = 21;
    const std::vector<Input>& inputs = ranks_[rank].inputs;
    Negotiator negotiator(tree_, rank, Config{}.fusion_threshold);
    std::vector<double> times;
    for (int replay = 0; replay < kReplays; ++replay) {
      Traffic replayed;
      const double start = thread_microseconds();
      for (std::size_t next = 0; next < inputs.size(); ++next) {
        feed(negotiator, inputs[next], replayed);
        if (next + 1 < inputs.size() && inputs[next + 1].tick == inputs[next].tick) continue;
        negotiator.flush([&](int, std::string_view message) { replayed.count(message); });
        negotiator.log().clear();
      }
      times.push_back(thread_microseconds() - start);
      require(replayed == traffic(rank), "rank {} did other work when replayed", rank);
    }
    std::sort(times.begin(), times.end());
    return times[kReplays / 2];
  }

 private:
  struct Rank {
    Rank(const Tree& tree, int rank) : negotiator(tree, rank, Config{}.fusion_threshold) {}

    Negotiator negotiator;
    std::vector<Input> inputs;
    Traffic traffic;
    std::size_t decided = 0;
  };

  void schedule(const Input& input) {
    if (input.tick >= std::ssize(calendar_)) calendar_.resize(input.tick + 1);
    calendar_[input.tick].push_back(input);
  }

  void feed(Negotiator& negotiator, const Input& input, Traffic& traffic) const {
    if (input.from == input.to) {
      ReadyRequest ready_request = ready_requests_[input.index];
      ready_request.last = {kUptime + input.tick * kTick, input.to};
      negotiator.mark_ready(std::move(ready_request));
    } else {
      traffic.count(messages_[input.index]);
      negotiator.receive(input.from, messages_[input.index]);
    }
  }

  void deliver(const Input& input) {
    Rank& self = ranks_[input.to];
    if (input.from == input.to) ++submitters_[input.index];
    self.inputs.push_back(input);
    feed(self.negotiator, input, self.traffic);
  }

  void speak(int rank, int tick) {
    Rank& self = ranks_[rank];
    self.negotiator.flush([&](int peer, std::string_view message) {
      self.traffic.count(message);
      // A decision goes to many ranks, and one copy serves them all.
      if (messages_.empty() || messages_.back() != message) messages_.emplace_back(message);
      const bool near = layout_.host_of(rank) == layout_.host_of(peer);
      schedule({tick + (near ? kTicksWithinHost : kTicksBetweenHosts), rank, peer,
                static_cast<int>(messages_.size()) - 1});
    });
    for (auto& log = self.negotiator.log(); !log.empty(); log.pop_front()) {
      const auto* batch = std::get_if<Batch>(&log.front());
      require(batch != nullptr, "rank {} took a decision that is no batch", rank);
      for (const Batch::Entry& entry : batch->entries) take(rank, entry.key);
    }
  }

  void take(int rank, const std::string& key) {
    const int index = index_of_.at(key);
    require(submitters_[index] == tree_.size(), "'{}' was decided before all submitted it", key);
    if (rank == 0) order_.push_back(index);
    const std::size_t position = ranks_[rank].decided++;
    require(position < order_.size() && order_[position] == index, "rank {} took '{}' out of order",
            rank, key);
  }

  Layout layout_;
  Tree tree_;
  std::vector<ReadyRequest> ready_requests_;
  std::unordered_map<std::string, int> index_of_;
  std::deque<Rank> ranks_;
  /// The inputs that are due, indexed by tick.
  std::vector<std::vector<Input>> calendar_;
  std::deque<std::string> messages_;
  std::array<int, kOperations> submitters_{};
  /// The operations as rank 0 has decided them.
  std::vector<int> order_;
};

Layout hosts_of(unsigned ranks_per_host, unsigned ranks) {
  std::vector<int> labels(ranks);
  for (unsigned rank = 0; rank < ranks; ++rank) labels[rank] = rank / ranks_per_host;
  return Layout(labels);
}

/// Adds a result for each N, and tells whether all of them meet the criterion.
bool simulate(unsigned ranks_per_host, unsigned most_ranks, boost::json::array& results) {
  bool all_within = true;
  Traffic first;
  for (unsigned ranks = kFewestRanks; ranks <= most_ranks; ranks *= 2) {
    Step step(hosts_of(ranks_per_host, ranks));
    step.run();
    const int by_messages = step.busiest_by(&Traffic::messages);
    const int by_bytes = step.busiest_by(&Traffic::bytes);
    const Traffic most{step.traffic(by_messages).messages, step.traffic(by_bytes).bytes};
    // Rank 0 also fuses, which its traffic does not show.
    double cpu = 0;
    for (const int rank : std::set{0, by_messages, by_bytes}) {
      cpu = std::max(cpu, step.cpu_microseconds(rank));
    }

    if (ranks == kFewestRanks) first = most;
    const Traffic limit{static_cast<std::size_t>(first.messages * growth_limit(ranks)),
                        static_cast<std::size_t>(first.bytes * growth_limit(ranks))};
    if (most.messages > limit.messages || most.bytes > limit.bytes) {
      all_within = false;
      std::cerr << fmt::format(
          "simulate_protocol: {} ranks, {} a host: {} messages and {} bytes, but log N allows {} "
          "and {}\n",
          ranks, ranks_per_host, most.messages, most.bytes, limit.messages, limit.bytes);
    }
    results.push_back(boost::json::object{{"ranks", ranks},
                                          {"ranks_per_host", ranks_per_host},
                                          {"depth", step.depth()},
                                          {"messages", most.messages},
                                          {"messages_limit", limit.messages},
                                          {"bytes", most.bytes},
                                          {"bytes_limit", limit.bytes},
                                          {"cpu_microseconds", cpu}});
  }
  return all_within;
}

std::optional<unsigned> parse_most_ranks(std::span<char*> arguments) {
  if (arguments.empty()) return kMostRanks;
  if (arguments.size() != 2 || std::string_view(arguments[0]) != "--max-ranks") return std::nullopt;
  const std::string_view text = arguments[1];
  unsigned ranks = 0;
  const char* const end = std::from_chars(text.data(), text.data() + text.size(), ranks).ptr;
  // The criterion compares sizes, so one size alone would always pass.
  const bool in_range = ranks >= 2 * kFewestRanks && ranks <= kMostRanks;
  return in_range && end == text.data() + text.size() ? std::optional(ranks) : std::nullopt;
}

}  // namespace
}  // namespace roundel::detail

int main(int argc, char** argv) {
  using namespace roundel::detail;
  const std::optional<unsigned> most_ranks = parse_most_ranks({argv + 1, argv + argc});
  if (!most_ranks) {
    std::cerr << fmt::format("usage: simulate_protocol [--max-ranks N], with N from {} to {}\n",
                             2 * kFewestRanks, kMostRanks);
    return 2;
  }
  try {
    boost::json::array results;
    bool within = true;
    for (const unsigned ranks_per_host : {8, 1}) {
      within &= simulate(ranks_per_host, *most_ranks, results);
    }
    std::cout << boost::json::object{{"simulation", true},
                                     {"operations", kOperations},
                                     {"seed", kSeed},
                                     {"within_log_n", within},
                                     {"results", std::move(results)}}
              << '\n';
    return within ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "simulate_protocol: " << error.what() << '\n';
    return 1;
  }
}
