#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;

/// Operation `id` of a mixture of kinds, dtypes, sizes and memories.
struct Mixed {
  const Engine& engine;
  int id;

  [[nodiscard]] Work submit() const {
    const std::string name = "tensor " + std::to_string(id);
    const DType dtype = id % 3 == 0 ? DType::Int32 : DType::Float32;
    const std::int64_t count = id % 97 == 0 ? 20'000 : id % 40;
    const Values values = [&](std::size_t) { return id + engine.rank(); };
    const Tensor tensor = id % 7 < 3 ? fill(engine.empty({count}, dtype), values)
                                     : make_tensor(dtype, {count}, values);
    switch (id % 10) {
      case 0: return engine.broadcast(tensor, {name, root()});
      case 1: return engine.allgather(tensor, {name});
      case 2: return engine.barrier({name});
      default: return engine.allreduce(tensor, {name, ReduceOp::Sum});
    }
  }

  void check(const Tensor& output) const {
    const int size = engine.size();
    const std::size_t each = count_of(output) / size;
    EXPECT_TRUE(holds(output, [&](std::size_t index) -> int {
      if (id % 10 == 0) return id + root();
      if (id % 10 == 1) return id + static_cast<int>(index / each);
      return id * size + size * (size - 1) / 2;
    })) << id;
  }

  [[nodiscard]] int root() const { return id / 10 % engine.size(); }
};

void submit_shuffled_and_check(const Engine& engine, int first, int count) {
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  std::mt19937 random(engine.rank() + first);
  std::shuffle(ids.begin(), ids.end(), random);
  std::vector<Work> works;
  for (const int id : ids) {
    works.push_back(Mixed{engine, id}.submit());
    if (random() % 100 == 0) std::this_thread::sleep_for(1ms * (random() % 4));
  }
  for (int index = 0; index < count; ++index) Mixed{engine, ids[index]}.check(works[index].wait());
}

TEST_P(Conformance, PairsOperationsSubmittedInAnyOrder) {
  run([](const Engine& engine) {
    submit_shuffled_and_check(engine, 0, 400);
    submit_shuffled_and_check(engine, 0, 400);
  });
}

TEST_P(Conformance, TakesOperationsFromManyThreads) {
  run([](const Engine& engine) {
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (int thread = 0; thread < 3; ++thread) {
      threads.emplace_back([&engine, thread] {
        submit_shuffled_and_check(engine, 1000 * thread, 100);
        for (int id = 1000 * thread; id < 1000 * thread + 30; ++id) {
          Mixed{engine, id}.check(Mixed{engine, id}.submit().wait());
        }
      });
    }
  });
}

TEST_P(Conformance, TakesABurstLargerThanAnyBuffer) {
  run([](const Engine& engine) {
    constexpr std::int64_t kCount = 9000;
    const Values ramp = [](std::size_t index) { return index; };
    const Tensor all = fill(engine.empty({kCount}, DType::Int32), ramp);
    std::vector<Work> works;
    for (std::int64_t index = 0; index < kCount; ++index) {
      const Tensor one{static_cast<std::int32_t*>(all.data) + index, DType::Int32};
      works.push_back(engine.allreduce(one, {.op = ReduceOp::Sum}));
    }
    for (const Work& work : works) work.wait();
    EXPECT_TRUE(holds(all, [&](std::size_t index) { return index * engine.size(); }));
  });
}

TEST_P(Conformance, ProgressesWhileNobodyWaits) {
  run([](const Engine& engine) {
    // The second time, the background threads have gone to sleep.
    for (const auto idle : {0ms, 60ms}) {
      std::this_thread::sleep_for(idle);
      const Work work =
          engine.allreduce(make_tensor(DType::Int32, {200'000}, 1), {.op = ReduceOp::Sum});
      while (!work.ended()) std::this_thread::sleep_for(1ms);
      EXPECT_TRUE(holds(work.wait(), engine.size()));
    }
  });
}

TEST_P(Conformance, HoldsABarrierUntilTheLastRankComes) {
  run([](const Engine& engine) {
    const bool last = engine.rank() == engine.size() - 1;
    if (last) engine.barrier({"others have looked"}).wait();
    const Work work = engine.barrier({"gate"});
    if (!last) {
      EXPECT_FALSE(work.poll());
      EXPECT_FALSE(work.wait_for(20ms));
      engine.barrier({"others have looked"}).wait();
    }
    while (!work.poll()) std::this_thread::yield();
    EXPECT_NO_THROW(work.wait());
  });
}

TEST_P(Conformance, KeepsTheTensorOfADroppedWorkAlive) {
  run([](const Engine& engine) {
    if (engine.on_device()) GTEST_SKIP() << "the engine holds the copy on the GPU";
    std::weak_ptr<void> memory;
    if (engine.rank() == 0) {
      const Tensor tensor = make_tensor(DType::Int32, {5000}, 7);
      memory = tensor.owner;
      static_cast<void>(engine.broadcast(tensor, {"dropped"}));
    }
    if (engine.size() > 1) {
      EXPECT_EQ(memory.expired(), engine.rank() != 0);
    }
    engine.barrier().wait();
    if (engine.rank() != 0) {
      EXPECT_TRUE(
          holds(engine.broadcast(make_tensor(DType::Int32, {5000}, 0), {"dropped"}).wait(), 7));
    }
    engine.barrier().wait();
    EXPECT_TRUE(memory.expired());
  });
}

TEST_P(Conformance, LetsTwoKindsShareAName) {
  run([](const Engine& engine) {
    const Work sum = engine.allreduce(make_tensor(DType::Int32, {2}, 1), {"x", ReduceOp::Sum});
    const Work gather = engine.allgather(make_tensor(DType::Int32, {2}, 5), {"x"});
    EXPECT_EQ(count_of(gather.wait()), 2 * engine.size());
    EXPECT_TRUE(holds(sum.wait(), engine.size()));
  });
}

}  // namespace
}  // namespace roundel::test
