#include <atomic>
#include <fstream>
#include <latch>
#include <sstream>
#include <thread>

#include "engine/monitor/trace_file.hpp"
#include "support/faulty_transport.hpp"
#include "support/job.hpp"
#include "support/thread_job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using detail::Config;
using testing::HasSubstr;

auto everywhere(const Config& config) {
  return [=](int) { return config; };
}

Tensor one() { return make_tensor(DType::Float32, {1}, 1); }

TEST(Deadlock, TellsEveryRankWhoWaitsForWhat) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0, 0}, {0, 1, 1, 0}}) {
    ThreadJob{hosts, everywhere({.deadlock_timeout = 300ms})}.run([](const Engine& engine) {
      const int rank = engine.rank();
      if (rank == 1) static_cast<void>(engine.barrier({"aside"}));
      const Work work =
          rank == 3 ? engine.join() : engine.allreduce(one(), {rank == 1 ? "b" : "a"});
      // Waiting in slices, as Python does, is waiting too.
      while (rank == 2 && !work.wait_for(20ms)) {
      }
      EXPECT_THAT([&] { work.wait(); },
                  throws(ErrorCode::Stalled,
                         "cannot match:\n"
                         "  ranks 0, 2: waiting for allreduce 'a'\n"
                         "  rank 1: waiting for allreduce 'b'; in flight: barrier 'aside'\n"
                         "  rank 3: waiting for join"));
    });
  }
}

TEST(Stall, OfASlowRankIsReportedAndNotFatal) {
  const Config config{.deadlock_timeout = 100ms, .stall_warning = 200ms};
  testing::internal::CaptureStderr();
  ThreadJob{{0, 0, 1}, everywhere(config)}.run([](const Engine& engine) {
    const auto other = [&] { return engine.barrier({"other"}); };
    if (engine.rank() == 2) {
      // It has something in flight and polls it, but it is not blocked.
      const Work polled = other();
      for (int count = 0; count < 150; ++count) {
        EXPECT_FALSE(polled.poll());
        std::this_thread::sleep_for(10ms);
      }
    }
    EXPECT_TRUE(holds(engine.allreduce(one(), {"loss"}).wait(), 1));
    if (engine.rank() != 2) other().wait();

    const std::vector<double> waited = engine.stats().seconds_waited;
    EXPECT_EQ(waited[engine.rank()], 0);
    EXPECT_EQ(waited[2] > 1, engine.rank() != 2);
  });
  const std::string output = testing::internal::GetCapturedStderr();
  EXPECT_THAT(output, HasSubstr("Missing ranks:\n"));
  EXPECT_THAT(output, HasSubstr("  ranks 0, 1: waiting for allreduce 'loss'\n"
                                "  rank 2: not waiting; in flight: barrier 'other'\n"));
}

TEST(Stall, EndsTheJobOnlyWhenThatIsAskedFor) {
  std::latch failed(1);
  ThreadJob{{0, 0}, everywhere({.stall_timeout = 200ms})}.run([&](const Engine& engine) {
    if (engine.rank() == 0) return failed.wait();
    EXPECT_THAT([&] { engine.allreduce(one(), {"w"}).wait(); },
                throws(ErrorCode::Stalled, "Missing ranks:\n0: [allreduce 'w']"));
    failed.count_down();
  });
}

TEST(LostRank, IsNamedOnAllOthers) {
  using Fault = FaultyTransport::Fault;
  // Rank 0 is the root of the tree, and rank 3 a leaf.
  for (const int lost : {0, 3}) {
    std::atomic<bool> cut = false;
    std::latch started(4);
    const auto wrap = [&](ThreadJob::Transport inner) {
      const bool afflicted = inner->rank() == lost;
      return std::make_unique<FaultyTransport>(std::move(inner), [&, afflicted] {
        return afflicted && cut ? Fault::CutOff : Fault::None;
      });
    };
    ThreadJob{
        {0, 1, 1, 2}, everywhere({.log_level = detail::LogLevel::Fatal, .peer_timeout = 2s}), wrap}
        .run([&](const Engine& engine) {
          engine.barrier().wait();
          started.arrive_and_wait();
          cut = true;
          const std::string named =
              engine.rank() == lost ? "" : "'w' cannot complete: rank " + std::to_string(lost);
          EXPECT_THAT([&] { engine.allreduce(one(), {"w"}).wait(); },
                      throws(ErrorCode::Shutdown, named + " is frozen, dead or cut off"));
        });
  }
}

TEST(Join, RefusesSubmissionsMeanwhile) {
  std::latch refused(1);
  ThreadJob{.hosts = {0, 0}}.run([&](const Engine& engine) {
    if (engine.rank() == 0) refused.wait();
    const Work join = engine.join();
    if (engine.rank() == 1) {
      EXPECT_THAT([&] { return engine.barrier(); },
                  throws(ErrorCode::InvalidArgument, "has joined"));
      refused.count_down();
    }
    EXPECT_TRUE(holds(join.wait(), 0));
  });
}

TEST(Timeline, KeepsAnyBytesAsText) {
  EXPECT_EQ(detail::json_string("a\"\\\n\xff\xc3(ü\xe2\x82"),
            R"("a\u0022\u005c\u000a\ufffd\ufffd(ü\ufffd\ufffd")");
}

TEST(Timeline, StartsAndStopsWhileOperationsRun) {
  const std::string path = testing::TempDir() + "timeline-" + std::to_string(getpid());
  ThreadJob{.hosts = {0, 0, 1}}.run([&](const Engine& engine) {
    std::jthread switcher([&] {
      for (int count = 0; count < 10; ++count) engine.start_timeline(path);
    });
    for (int count = 0; count < 200; ++count) engine.allreduce(one()).wait();
    switcher.join();
    engine.barrier({"last"}).wait();
    engine.stop_timeline();
  });
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  std::remove(path.c_str());
  EXPECT_THAT(text.str(), testing::AllOf(HasSubstr("barrier.last"), testing::EndsWith("}\n]\n")));
}

}  // namespace
}  // namespace roundel::test
