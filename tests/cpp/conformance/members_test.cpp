// Operations that only some ranks take part in: process sets, and join.

#include <algorithm>
#include <numeric>
#include <random>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using Ranks = std::vector<int>;

Ranks ranks_where(const Engine& engine, const std::function<bool(int)>& chosen) {
  Ranks ranks(engine.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, std::not_fn(chosen));
  return ranks;
}

std::int64_t index_in(const Ranks& ranks, int rank) {
  return std::find(ranks.begin(), ranks.end(), rank) - ranks.begin();
}

/// Starts one of each collective among `members`, of whom only `active` submit. Returns the checks.
std::vector<std::function<void()>> start_all(const Engine& engine, const Ranks& members,
                                             const Ranks& active, std::int64_t each) {
  const ProcessSet set(members);
  const int self = engine.rank();
  const std::int64_t own = index_in(members, self) * each;
  const auto mine = [&] {
    return fill(engine.empty({each * std::ssize(members)}, DType::Float64), noise(self));
  };
  const auto over_active = [=](ReduceOp op) {
    return reduced([=](int index, std::size_t i) { return noise(active[index])(i); },
                   std::ssize(active), op);
  };
  std::vector<std::function<void()>> checks;
  const auto expect = [&](const Work& work, std::int64_t count, const Values& values) {
    checks.emplace_back([=] {
      EXPECT_EQ(count_of(work.wait()), count);
      EXPECT_TRUE(holds(work.wait(), values)) << testing::PrintToString(members);
    });
  };
  const std::int64_t all = each * std::ssize(members);
  const Values sum = over_active(ReduceOp::Sum);
  expect(engine.allreduce(mine(), {.name = "mean", .process_set = set}), all,
         [=](std::size_t i) { return static_cast<double>(sum(i)) / std::ssize(members); });
  expect(engine.allreduce(make_tensor(DType::Int32, {each}, noise(self)),
                          {.op = ReduceOp::Min, .process_set = set}),
         each, over_active(ReduceOp::Min));
  expect(engine.allreduce(make_tensor(DType::Int32, {1}, -1),
                          {.op = ReduceOp::Max, .process_set = set}),
         1, [](std::size_t) { return -1; });
  expect(engine.allreduce(make_tensor(DType::Float32, {1}, 2),
                          {.op = ReduceOp::Product, .process_set = set}),
         1, [=](std::size_t) { return 1 << active.size(); });
  // Equal vectors give their average.
  expect(engine.allreduce(make_tensor(DType::Float32, {4}, 3),
                          {.op = ReduceOp::Adasum, .process_set = set}),
         4, [](std::size_t) { return 3; });
  expect(engine.broadcast(mine(), {"copy", active.back(), set}), all, noise(active.back()));
  expect(engine.allgather(make_tensor(DType::Int8, {each}, noise(self)), {.process_set = set}),
         each * std::ssize(active),
         [=](std::size_t i) { return noise(active[i / each])(i % each); });
  expect(engine.alltoall(mine(), {.process_set = set}), each * std::ssize(active),
         [=](std::size_t i) { return noise(active[i / each], own)(i % each); });
  expect(engine.reducescatter(mine(), {.op = ReduceOp::Sum, .process_set = set}), each,
         [=](std::size_t i) { return sum(own + i); });
  expect(engine.barrier({.process_set = set}), 0, {});
  return checks;
}

TEST_P(Conformance, RunsEveryCollectiveInOverlappingSetsAtOnce) {
  run([](const Engine& engine) {
    const int last = engine.size() - 1;
    std::vector<Ranks> sets{
        ranks_where(engine, [](int) { return true; }),
        ranks_where(engine, [](int rank) { return rank % 2 == 0; }),
        ranks_where(engine, [](int rank) { return rank > 0; }),
        ranks_where(engine, [](int rank) { return rank < 3; }),
        ranks_where(engine, [&](int rank) { return rank == 1 || rank == last; }),
        {last}};
    std::sort(sets.begin(), sets.end());
    sets.erase(std::unique(sets.begin(), sets.end()), sets.end());
    std::erase_if(
        sets, [&](const Ranks& set) { return index_in(set, engine.rank()) == std::ssize(set); });
    std::mt19937 random(engine.rank());
    for (const std::int64_t each : {1, engine.size() > 5 ? 501 : 9001, 3}) {
      std::shuffle(sets.begin(), sets.end(), random);
      std::vector<std::vector<std::function<void()>>> checks;
      checks.reserve(sets.size());
      for (const Ranks& set : sets) checks.push_back(start_all(engine, set, set, each));
      for (const auto& of_set : checks) {
        for (const auto& check : of_set) check();
      }
    }
  });
}

TEST_P(Conformance, KeepsASetsErrorsWithinIt) {
  run([](const Engine& engine) {
    if (engine.size() < 3) return;
    const ProcessSet set({2, 1});
    const auto submit = [&] {
      return engine.allreduce(make_tensor(DType::Int8, {engine.rank()}, 0),
                              {.name = "w", .process_set = set});
    };
    if (engine.rank() == 1 || engine.rank() == 2) {
      EXPECT_THAT([&] { submit().wait(); },
                  throws(ErrorCode::Mismatch,
                         "'w' among ranks 1, 2: shape is [1] on rank 1 but [2] on rank 2"));
      EXPECT_THAT([&] { return engine.broadcast(make_tensor(DType::Int8, {}, 0), {"w", 0, set}); },
                  throws(ErrorCode::InvalidArgument, "root 0 is not in its process set"));
    } else {
      EXPECT_THAT(submit, throws(ErrorCode::InvalidArgument,
                                 "is not in its process set, which holds ranks 1, 2"));
    }
    EXPECT_TRUE(holds(engine.allreduce(make_tensor(DType::Int8, {2}, 5), {"w"}).wait(), 5));
  });
}

TEST_P(Conformance, TreatsJoinedRanksAsNeutral) {
  run([](const Engine& engine) {
    const Ranks all = ranks_where(engine, [](int) { return true; });
    const Ranks later =
        ranks_where(engine, [&](int rank) { return rank > 0 || engine.size() == 1; });
    // In one order rank 0 is the first to run out of work, and in the other the last.
    for (const bool ascending : {true, false}) {
      const auto steps_of = [&](int rank) {
        return std::min(ascending ? rank : engine.size() - 1 - rank, 3);
      };
      for (int step = 0; step < steps_of(engine.rank()); ++step) {
        for (const Ranks& set : {all, later}) {
          Ranks active = set;
          std::erase_if(active, [&](int rank) { return steps_of(rank) <= step; });
          if (index_in(active, engine.rank()) == std::ssize(active)) continue;
          for (const auto& check : start_all(engine, set, active, step == 0 ? 2001 : 2)) check();
        }
      }
      const int last = static_cast<int>(load(engine.join().wait(), 0));
      // All name the same rank, and their unnamed operations are in step again.
      EXPECT_TRUE(holds(engine.allgather(make_tensor(DType::Int32, {}, last)).wait(), last));
    }
  });
}

TEST_P(Conformance, FinishesWhatARankSubmittedBeforeItJoined) {
  run([](const Engine& engine) {
    const Tensor tensor = make_tensor(DType::Int32, {2}, 1);
    const Work sum = engine.allreduce(tensor, {"early", ReduceOp::Sum});
    const Work successor = engine.allgather(make_tensor(DType::Int32, {1}, 1), {"early"});
    if (engine.rank() > 0) {
      successor.wait();
      EXPECT_THAT([&] { engine.broadcast(tensor, {"w", 0}).wait(); },
                  throws(ErrorCode::Mismatch, "'w' cannot complete: its root, rank 0, has joined"));
    }
    engine.join().wait();
    EXPECT_TRUE(holds(sum.wait(), engine.size()));
    EXPECT_EQ(count_of(successor.wait()), engine.size());
  });
}

}  // namespace
}  // namespace roundel::test
