// The real protocol code, with a seeded random schedule in place of threads and networks.

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "protocol/describe.hpp"
#include "protocol/negotiator.hpp"
#include "protocol/wire.hpp"

namespace roundel::detail {
namespace {

struct Request {
  std::string name;
  Signature signature;
  /// These ranks give another shape.
  std::set<int> dissenters;
  /// This rank's tensor is not in the arena.
  int outsider;
};

class Simulation {
 public:
  Simulation(unsigned seed, int size, int requests)
      : random_(seed), tree_(random_layout(size)), threshold_(pick(3) * 600) {
    for (int index = 0; index < requests; ++index) add_request(size);
    for (int rank = 0; rank < size; ++rank) {
      Rank& self = ranks_.emplace_back(tree_, rank, threshold_);
      for (const auto& [name, request] : requests_) self.todo.insert(self.todo.end(), kUses, name);
      std::shuffle(self.todo.begin(), self.todo.end(), random_);
      self.sloth = pick(4) == 0 ? 6 : 1;
    }
  }

  /// With a leaver, that rank shuts down at a random moment.
  void run(int leaver = -1) {
    int steps_to_leave = leaver < 0 ? -1 : pick(static_cast<int>(ranks_.size()) * 100);
    do {
      if (steps_to_leave-- == 0) ranks_[leaver].negotiator.leave();
      for (int turn = 0; turn < (leaver < 0 ? std::ssize(ranks_) : 1); ++turn) {
        act(pick(static_cast<int>(ranks_.size())));
      }
    } while (steps_to_leave >= 0 || !settled());
    for (const Rank& rank : ranks_) ASSERT_EQ(rank.history, ranks_.front().history);
  }

  void expect_all_decided() const {
    for (const Rank& rank : ranks_) {
      EXPECT_EQ(rank.decided, kUses * requests_.size());
      EXPECT_EQ(rank.negotiator.open_ballots(), 0);
    }
  }

  void expect_closed_by(int leaver) const {
    for (const Rank& rank : ranks_) {
      ASSERT_TRUE(rank.negotiator.finished());
      EXPECT_EQ(rank.negotiator.closure()->rank, leaver);
    }
  }

  [[nodiscard]] int fused_batches() const { return fused_batches_; }

 private:
  static constexpr std::size_t kUses = 2;

  struct Rank {
    Rank(const Tree& tree, int rank, std::size_t threshold) : negotiator(tree, rank, threshold) {}

    Negotiator negotiator;
    std::vector<std::string> todo;
    std::set<std::string> in_flight;
    std::map<int, std::deque<std::string>> inbox;
    std::string history;
    std::size_t decided = 0;
    int sloth = 1;
  };

  int pick(int below) { return static_cast<int>(random_() % below); }

  Layout random_layout(int size) {
    const int hosts = 1 + pick(size);
    std::vector<int> labels(size);
    for (int& label : labels) label = pick(pick(2) == 0 ? hosts : 1 + hosts / 16);
    return Layout(labels);
  }

  void add_request(int size) {
    Request request{"t" + std::to_string(requests_.size()), {}, {}, pick(2 * size)};
    request.signature = {static_cast<Collective>(pick(3)), {}, 0, {1 + pick(100)}};
    if (pick(3) == 0) request.signature.reduction.dtype = DType::Int32;
    if (request.signature.collective == Collective::Broadcast) request.signature.root = pick(2);
    while (size > 1 && pick(5) == 0) request.dissenters.insert(1 + pick(size - 1));
    requests_[request.name] = request;
  }

  void act(int rank) {
    Rank& self = ranks_[rank];
    if (pick(self.sloth) != 0) return;
    for (int count = pick(5); count > 0; --count) submit(rank);
    for (auto& [peer, messages] : self.inbox) {
      for (; !messages.empty() && pick(2) == 0; messages.pop_front()) {
        EXPECT_FALSE(self.negotiator.finished()) << "a message came after the end";
        self.negotiator.receive(peer, messages.front());
      }
    }
    if (pick(2) == 0) flush(rank);
    for (auto& log = self.negotiator.log(); !log.empty() && pick(4) != 0; log.pop_front()) {
      take(rank, log.front());
    }
  }

  void flush(int rank) {
    ranks_[rank].negotiator.flush(
        [&](int peer, std::string_view text) { ranks_[peer].inbox[rank].emplace_back(text); });
  }

  static auto submittable(Rank& self) {
    if (self.negotiator.closure()) return self.todo.end();
    return std::find_if(self.todo.begin(), self.todo.end(),
                        [&](const std::string& name) { return !self.in_flight.contains(name); });
  }

  void submit(int rank) {
    Rank& self = ranks_[rank];
    const auto next = submittable(self);
    if (next == self.todo.end()) return;
    const Request& request = requests_[*next];
    self.in_flight.insert(*next);
    self.todo.erase(next);
    ++submissions_[request.name];

    Vote vote{request.name, request.signature, rank != request.outsider};
    if (request.dissenters.contains(rank)) vote.signature.shape = {777};
    if (vote.signature.collective == Collective::Allgather) vote.extents = {{rank, rank % 2}};
    self.negotiator.vote(vote);
  }

  void take(int rank, const Decision& decision) {
    Rank& self = ranks_[rank];
    append(self.history, decision);
    const auto conclude = [&](const std::string& name) {
      EXPECT_EQ(self.in_flight.erase(name), 1);
      ++self.decided;
      if (rank == 0) {
        EXPECT_GE(submissions_[name], ++decisions_[name] * ranks_.size()) << "decided too early";
      }
    };
    if (const auto* rejection = std::get_if<Rejection>(&decision)) {
      conclude(rejection->name);
      const std::set<int>& dissenters = requests_[rejection->name].dissenters;
      const std::string ranks = describe_ranks({dissenters.begin(), dissenters.end()});
      EXPECT_THAT(rejection->message, testing::EndsWith("777] on " + ranks));
    } else if (const auto* batch = std::get_if<Batch>(&decision)) {
      for (const Batch::Entry& entry : batch->entries) conclude(entry.name);
      if (rank == 0) check(*batch);
    }
  }

  void check(const Batch& batch) {
    const Signature& first = requests_[batch.entries.front().name].signature;
    std::size_t bytes = 0;
    for (const Batch::Entry& entry : batch.entries) {
      const Request& request = requests_[entry.name];
      EXPECT_TRUE(request.dissenters.empty());
      EXPECT_EQ(batch.in_arena, request.outsider >= std::ssize(ranks_));
      EXPECT_EQ(request.signature.collective, first.collective);
      EXPECT_EQ(request.signature.root, first.root);
      EXPECT_TRUE(first.collective != Collective::Allreduce ||
                  request.signature.reduction == first.reduction);
      const bool gathers = first.collective == Collective::Allgather;
      std::vector<std::int64_t> rows(gathers ? ranks_.size() : 0);
      for (std::size_t rank = 1; rank < rows.size(); rank += 2) rows[rank] = 1;
      EXPECT_EQ(entry.rows, rows);
      bytes += 4 * request.signature.shape.front() * (gathers ? ranks_.size() / 2 : 1);
    }
    if (batch.entries.size() == 1) return;
    EXPECT_LE(bytes, threshold_);
    ++fused_batches_;
  }

  /// Whether nothing more can happen. A deadlock ends here too, with requests undecided.
  bool settled() {
    const auto quiet = [&] {
      return std::all_of(ranks_.begin(), ranks_.end(), [](Rank& self) {
        return self.negotiator.log().empty() && submittable(self) == self.todo.end() &&
               std::all_of(self.inbox.begin(), self.inbox.end(),
                           [](const auto& link) { return link.second.empty(); });
      });
    };
    if (!quiet()) return false;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) flush(rank);
    return quiet();
  }

  std::mt19937 random_;
  Tree tree_;
  std::size_t threshold_;
  std::map<std::string, Request> requests_;
  std::deque<Rank> ranks_;
  std::map<std::string, std::size_t> submissions_;
  std::map<std::string, std::size_t> decisions_;
  int fused_batches_ = 0;
};

constexpr std::array kSizes{1, 2, 3, 5, 12, 40};

TEST(Simulation, AllRanksTakeTheSameDecisionsOnce) {
  int fused_batches = 0;
  for (unsigned seed = 0; seed < 240 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Simulation simulation(seed, kSizes[seed % kSizes.size()], 30);
    simulation.run();
    simulation.expect_all_decided();
    fused_batches += simulation.fused_batches();
  }
  EXPECT_GT(fused_batches, 100);
}

TEST(Simulation, RunsAThousandRanks) {
  Simulation simulation(1, 1024, 12);
  simulation.run();
  simulation.expect_all_decided();
}

TEST(Simulation, AShutdownAtAnyMomentLeavesNoMessageUnread) {
  for (unsigned seed = 0; seed < 240 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const int size = kSizes[seed % kSizes.size()];
    const int leaver = static_cast<int>(seed / kSizes.size()) % size;
    Simulation simulation(seed, size, 30);
    simulation.run(leaver);
    simulation.expect_closed_by(leaver);
  }
}

}  // namespace
}  // namespace roundel::detail
