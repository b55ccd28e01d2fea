#include <thread>

#include "support/faulty_transport.hpp"
#include "support/job.hpp"
#include "support/thread_job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using detail::Config;
using detail::Runtime;

using Fault = FaultyTransport::Fault;

/// A job in which rank 1 has the fault.
ThreadJob faulty_job(std::vector<int> hosts, Fault fault) {
  return {.hosts = std::move(hosts), .wrap = [=](ThreadJob::Transport inner) {
            const bool afflicted = inner->rank() == 1;
            return std::make_unique<FaultyTransport>(
                std::move(inner), [=] { return afflicted ? fault : Fault::None; });
          }};
}

void expect_sum(const Engine& engine, const Tensor& tensor) {
  fill(tensor, [](std::size_t index) { return index % 100; });
  engine.allreduce(tensor, {.op = ReduceOp::Sum}).wait();
  EXPECT_TRUE(holds(tensor, [&](std::size_t index) { return index % 100 * engine.size(); }));
}

TEST(Shutdown, FailsTheOperationsOfAllRanksAndNamesTheOneThatLeft) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 1}}) {
    for (const int leaver : {0, 2}) {
      ThreadJob{.hosts = hosts}.run([&](const Engine& engine, Runtime& runtime) {
        const Tensor tensor = make_tensor(DType::Int32, {4}, 3);
        const std::string name = "only on rank " + std::to_string(engine.rank());
        const Work work = engine.allreduce(tensor, {name});
        const Work successor = engine.broadcast(tensor, {name});
        engine.barrier().wait();
        if (engine.rank() == leaver) runtime.shut_down();

        const std::string cause =
            "' cannot complete: Roundel has been shut down by rank " + std::to_string(leaver);
        EXPECT_THAT([&] { work.wait(); }, throws(ErrorCode::Shutdown, name + cause));
        EXPECT_THAT([&] { successor.wait(); }, throws(ErrorCode::Shutdown, name + cause));
        EXPECT_THAT([&] { return engine.barrier({"later"}); },
                    throws(ErrorCode::Shutdown, "later" + cause));
        EXPECT_TRUE(holds(tensor, 3));
      });
    }
  }
}

TEST(Shutdown, LeavesArenaTensorsValid) {
  std::vector<Tensor> kept(2);
  ThreadJob{.hosts = {0, 0}}.run([&](const Engine& engine) {
    kept[engine.rank()] = engine.empty({5000}, DType::Int32);
    expect_sum(engine, kept[engine.rank()]);
  });
  EXPECT_TRUE(holds(kept[1], [](std::size_t index) { return index % 100 * 2; }));
}

TEST(Failure, OfOneRanksNetworkReachesAllRanks) {
  // Rank 1 is a leaf of the tree, and then the leader of a host.
  for (const std::vector<int>& hosts : {std::vector{0, 1, 2, 2}, {0, 1, 1, 1}}) {
    faulty_job(hosts, Fault::CannotSend).run([](const Engine& engine) {
      const Work work = engine.allreduce(make_tensor(DType::Float32, {100}, 1), {"w"});
      EXPECT_THAT([&] { work.wait(); },
                  throws(engine.rank() == 1 ? ErrorCode::System : ErrorCode::Shutdown,
                         "'w' cannot complete: the engine of rank 1 failed: the cable melted"));
    });
  }
}

TEST(Eager, ASmallCollectiveOfTwoHostsNeedsNoTransferOfItsOwn) {
  faulty_job({0, 1}, Fault::CannotSend).run([](const Engine& engine) {
    expect_sum(engine, make_tensor(DType::Float32, {100}, 0));
  });
}

TEST(Eager, AnOperationThatOneRankHasCompletedOutlastsItsShutdown) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1}}) {
    for (const int leaver : {0, 1}) {
      ThreadJob{.hosts = hosts}.run([&](const Engine& engine, Runtime& runtime) {
        const Work work =
            engine.allreduce(make_tensor(DType::Int32, {4}, 1), {.op = ReduceOp::Sum});
        if (engine.rank() != leaver && !work.poll()) std::this_thread::sleep_for(3ms);
        EXPECT_TRUE(holds(work.wait(), engine.size()));
        if (engine.rank() == leaver) runtime.shut_down();
      });
    }
  }
}

TEST(Failure, KeepsTheTensorsThatTransfersMayStillUse) {
  faulty_job({0, 1}, Fault::CannotSend).run([](const Engine& engine) {
    std::weak_ptr<void> memory;
    {
      const Tensor tensor = make_tensor(DType::Float32, {100'000}, 1);
      memory = tensor.owner;
      EXPECT_THROW(engine.allreduce(tensor, {"w"}).wait(), Error);
    }
    // Only rank 1 is sure to have begun the batch.
    EXPECT_TRUE(engine.rank() != 1 || !memory.expired());
  });
}

TEST(Fallback, UsesTheNetworkWhenMemoryCannotBeShared) {
  testing::internal::CaptureStderr();
  faulty_job({0, 0, 0}, Fault::CannotMapMemory).run([](const Engine& engine) {
    EXPECT_EQ(engine.local_size(), 3);
    expect_sum(engine, engine.empty({50'000}, DType::Int32));
  });
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "roundel: rank 1: warning: no access; MPI will carry all data, which is slower than "
            "shared memory\n");
}

TEST(Fallback, WarnsOnceAndUsesTheStagingBuffersWhenOneRanksArenaIsFull) {
  const auto config = [](int rank) { return Config{.arena_size = rank == 1 ? 4096 : 1 << 24}; };
  testing::internal::CaptureStderr();
  ThreadJob{.hosts = {0, 0}, .config = config}.run([](const Engine& engine) {
    for (int repeat = 0; repeat < 2; ++repeat) {
      const Tensor tensor = engine.empty({50'000}, DType::Int32);
      EXPECT_EQ(engine.in_arena(tensor), engine.rank() == 0);
      expect_sum(engine, tensor);
    }
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex("roundel: rank 1: warning: [^\n]*ROUNDEL_ARENA_SIZE[^\n]*\n"));
}

TEST(Fallback, ToleratesRanksWithDifferentSettings) {
  const auto config = [](int rank) {
    return rank == 1 ? Config{.fusion_threshold = 0, .shared_memory = false} : Config{};
  };
  ThreadJob{.hosts = {0, 0, 0}, .config = config}.run(
      [](const Engine& engine) { expect_sum(engine, engine.empty({50'000}, DType::Int32)); });
}

}  // namespace
}  // namespace roundel::test
