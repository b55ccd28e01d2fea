// The real protocol code, with a seeded random schedule in place of threads and networks.

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "protocol/negotiator.hpp"
#include "protocol/wire.hpp"

namespace roundel::detail {
namespace {

struct SimulatedOp {
  std::string name;
  Signature signature;
  std::vector<int> members;
  /// These ranks give another shape.
  std::set<int> mismatched_ranks;
  /// This rank's tensor is not in the arena.
  int outsider;
};

class Simulation {
 public:
  /// With `joins`, some ranks leave part of their requests out, and all ranks join in the end.
  Simulation(unsigned seed, int size, int requests, bool joins = false)
      : random_(seed), tree_(random_layout(size)), threshold_(pick(3) * 600) {
    for (int index = 0; index < requests; ++index) add_request(size);
    for (int rank = 0; rank < size; ++rank) {
      Rank& self = ranks_.emplace_back(tree_, rank, threshold_);
      for (const auto& [name, request] : requests_) {
        if (!std::binary_search(request.members.begin(), request.members.end(), rank)) continue;
        self.todo.insert(self.todo.end(), kUses, name);
      }
      std::shuffle(self.todo.begin(), self.todo.end(), random_);
      if (joins && pick(2) == 0) {
        // With a second use to wait for, two such ranks could each keep the other from joining.
        const std::set some(self.todo.begin(), self.todo.begin() + pick(1 + std::ssize(self.todo)));
        self.todo.assign(some.begin(), some.end());
      }
      self.due = self.todo.size();
      self.will_join = joins;
      self.sloth = pick(4) == 0 ? 6 : 1;
    }
  }

  /// If `leaver` is a rank, it shuts down at a random moment.
  void run(int leaver = -1) {
    int steps_to_leave = leaver < 0 ? -1 : pick(static_cast<int>(ranks_.size()) * 100);
    do {
      if (steps_to_leave-- == 0) ranks_[leaver].negotiator.close({std::to_string(leaver)});
      for (int turn = 0; turn < (leaver < 0 ? std::ssize(ranks_) : 1); ++turn) {
        act(pick(static_cast<int>(ranks_.size())));
      }
    } while (steps_to_leave >= 0 || !settled());
    for (const Rank& rank : ranks_) ASSERT_EQ(rank.history, ranks_.front().history);
  }

  void expect_all_decided() const {
    for (const Rank& rank : ranks_) {
      EXPECT_EQ(rank.decided, rank.due);
      EXPECT_FALSE(rank.joined);
      EXPECT_EQ(rank.negotiator.pending_count(), 0);
    }
  }

  void expect_closed_by(int leaver) const {
    for (const Rank& rank : ranks_) {
      ASSERT_TRUE(rank.negotiator.finished());
      EXPECT_EQ(rank.negotiator.shutdown()->cause, std::to_string(leaver));
    }
  }

  /// Some ranks exit in place of joining, and rank `first` always does.
  void choose_exits(int first) {
    for (Rank& rank : ranks_) rank.exits = pick(2) == 0;
    ranks_[first].exits = true;
  }

  void expect_ended_by_exits() const {
    for (const Rank& rank : ranks_) {
      EXPECT_EQ(rank.decided, rank.due);
      ASSERT_TRUE(rank.negotiator.finished());
      EXPECT_THAT(rank.negotiator.shutdown()->cause, testing::EndsWith(" has exited"));
    }
  }

  [[nodiscard]] int fused_batches() const { return fused_batches_; }
  [[nodiscard]] int absences() const { return absences_; }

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
    std::size_t due = 0;
    int sloth = 1;
    bool will_join = false;
    bool exits = false;
    bool joined = false;
  };

  int pick(int below) { return static_cast<int>(random_() % below); }

  Layout random_layout(int size) {
    const int hosts = 1 + pick(size);
    std::vector<int> labels(size);
    for (int& label : labels) label = pick(pick(2) == 0 ? hosts : 1 + hosts / 16);
    return Layout(labels);
  }

  void add_request(int size) {
    std::vector<int> members(size);
    std::iota(members.begin(), members.end(), 0);
    std::string key = "t" + std::to_string(requests_.size());
    if (pick(2) == 0) {
      const int stride = 2 + pick(2);
      const int first = pick(std::min(size, 3));
      std::erase_if(members,
                    [&](int rank) { return rank < first || (rank - first) % stride != 0; });
      key.insert(0, scope_for(members));
    }
    SimulatedOp request{key,
                        {{static_cast<Collective>(pick(3))}, {{DType::Float32, {1 + pick(100)}}}},
                        members,
                        {},
                        pick(2 * size)};
    if (pick(3) == 0) request.signature.action.op = ReduceOp::Max;
    if (request.signature.action.collective == Collective::Broadcast)
      request.signature.action.root = size + pick(2);
    while (members.size() > 1 && pick(5) == 0)
      request.mismatched_ranks.insert(members[1 + pick(std::ssize(members) - 1)]);
    requests_[key] = request;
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
    if (self.negotiator.shutdown()) return self.todo.end();
    return std::find_if(self.todo.begin(), self.todo.end(),
                        [&](const std::string& name) { return !self.in_flight.contains(name); });
  }

  void submit(int rank) {
    Rank& self = ranks_[rank];
    if (self.todo.empty() && std::exchange(self.will_join, false)) {
      self.joined = true;
      self.exits ? self.negotiator.exit(Time(rank)) : self.negotiator.join(Time(rank));
    }
    const auto next = submittable(self);
    if (next == self.todo.end()) return;
    const SimulatedOp& request = requests_[*next];
    self.in_flight.insert(*next);
    self.todo.erase(next);

    ReadyRequest ready_request{request.name, request.signature, rank != request.outsider};
    if (request.mismatched_ranks.contains(rank)) ready_request.signature.tensors[0].shape = {777};
    if (ready_request.signature.action.collective == Collective::Allgather)
      ready_request.extents = {{rank, {rank % 2}}};
    self.negotiator.mark_ready(ready_request);
  }

  std::vector<int> present(const std::string& key, const std::vector<int>& absent) {
    std::vector<int> ranks = requests_[key].members;
    for (const int rank : absent) EXPECT_EQ(std::erase(ranks, rank), 1);
    return ranks;
  }

  [[nodiscard]] int first_exited(const std::vector<int>& absent) const {
    const auto found = std::ranges::find_if(absent, [&](int rank) { return ranks_[rank].exits; });
    return found == absent.end() ? -1 : *found;
  }

  void take(int rank, const Decision& decision) {
    Rank& self = ranks_[rank];
    append(self.history, decision);
    // A decision that came too early would find a member without the operation.
    const auto conclude = [&](const std::string& key, const std::vector<int>& absent) {
      const std::vector<int>& members = requests_[key].members;
      const bool is_absent = std::binary_search(absent.begin(), absent.end(), rank);
      const bool takes_part =
          !is_absent && std::binary_search(members.begin(), members.end(), rank);
      EXPECT_TRUE(!is_absent || self.joined);
      EXPECT_EQ(self.in_flight.erase(key), takes_part ? 1 : 0);
      self.decided += takes_part ? 1 : 0;
      absences_ += is_absent ? 1 : 0;
    };
    if (const auto* rejection = std::get_if<Rejection>(&decision)) {
      conclude(rejection->key, rejection->absent);
      EXPECT_EQ(rejection->exited_rank, first_exited(rejection->absent));
      if (rejection->exited_rank >= 0) return;
      std::set<int> mismatched_ranks = requests_[rejection->key].mismatched_ranks;
      for (const int absent : rejection->absent) mismatched_ranks.erase(absent);
      const std::string ranks = describe_ranks({mismatched_ranks.begin(), mismatched_ranks.end()});
      EXPECT_THAT(rejection->message + " ", testing::HasSubstr("777] on " + ranks + " "));
    } else if (const auto* batch = std::get_if<Batch>(&decision);
               batch && batch->entries[0].key == kJoinKey) {
      EXPECT_TRUE(std::exchange(self.joined, false) && self.in_flight.empty());
      EXPECT_EQ(batch->entries[0].last.rank, ranks_.size() - 1);
    } else if (batch != nullptr) {
      for (const Batch::Entry& entry : batch->entries) conclude(entry.key, batch->absent);
      if (rank == 0) check(*batch);
    }
  }

  void check(const Batch& batch) {
    const SimulatedOp& first = requests_[batch.entries.front().key];
    const std::vector<int> ranks = present(first.name, batch.absent);
    EXPECT_EQ(first_exited(batch.absent), -1);
    std::size_t bytes = 0;
    for (const Batch::Entry& entry : batch.entries) {
      const SimulatedOp& request = requests_[entry.key];
      const auto dissent = std::count_if(ranks.begin(), ranks.end(), [&](int rank) {
        return request.mismatched_ranks.contains(rank);
      });
      EXPECT_TRUE(dissent == 0 || dissent == std::ssize(ranks));
      EXPECT_EQ(batch.in_arena, std::count(ranks.begin(), ranks.end(), request.outsider) == 0);
      EXPECT_EQ(request.signature.action, first.signature.action);
      EXPECT_EQ(request.members, first.members);
      std::vector<std::int64_t> rows;
      if (first.signature.action.collective == Collective::Allgather) {
        for (const int rank : ranks) rows.push_back(rank % 2);
      }
      EXPECT_EQ(entry.rows, rows);
      bytes += request.signature.tensors[0].bytes() *
               (rows.empty() ? 1 : std::reduce(rows.begin(), rows.end()));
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
               !(self.todo.empty() && self.will_join) &&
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
  std::map<std::string, SimulatedOp> requests_;
  std::deque<Rank> ranks_;
  int fused_batches_ = 0;
  int absences_ = 0;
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

TEST(Simulation, RanksThatJoinHoldNothingUp) {
  int absences = 0;
  for (unsigned seed = 0; seed < 240 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Simulation simulation(seed, kSizes[seed % kSizes.size()], 20, true);
    simulation.run();
    simulation.expect_all_decided();
    absences += simulation.absences();
  }
  EXPECT_GT(absences, 1000);
}

TEST(Simulation, OnlyWhatNeedsARankThatHasExitedFails) {
  int absences = 0;
  for (unsigned seed = 0; seed < 80 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const int size = kSizes[seed % kSizes.size()];
    Simulation simulation(seed, size, 20, true);
    simulation.choose_exits(static_cast<int>(seed / kSizes.size()) % size);
    simulation.run();
    simulation.expect_ended_by_exits();
    absences += simulation.absences();
  }
  EXPECT_GT(absences, 300);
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
