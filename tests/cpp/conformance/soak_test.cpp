// Rounds of random collectives. ci/soak runs them for minutes.

#include <malloc.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "support/job.hpp"
#include "support/random_call.hpp"

namespace roundel::test {
namespace {

constexpr int kMostThreads = 3;

std::int64_t setting(const char* name, std::int64_t fallback) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text == nullptr ? fallback : std::stoll(text);
}

/// Submits all before it waits for any, since other ranks have other orders.
void run_calls(const Engine& engine, const std::vector<const RandomCall*>& calls, Random random) {
  std::vector<std::pair<const RandomCall*, Work>> pending;
  for (const RandomCall* call : calls) {
    if (random.one_in(8))
      std::this_thread::sleep_for(std::chrono::microseconds(random.below(2000)));
    pending.emplace_back(call, call->submit(engine));
    if (random.one_in(8)) std::ignore = random.one_of(pending).second.poll();
  }
  random.shuffle(pending);
  for (const auto& [call, work] : pending) EXPECT_TRUE(call->check(work, engine.rank()));
}

std::int64_t run_round(const Engine& engine, std::uint64_t seed, std::int64_t round) {
  SCOPED_TRACE(testing::Message() << "round " << round << " of seed " << seed);
  Random common(scramble(seed, round));
  const int joined = common.one_in(5) ? static_cast<int>(common.below(engine.size())) : -1;
  std::vector<RandomCall> calls;
  for (auto count = 1 + common.below(40); count > 0; --count) {
    // Old names come back with other arguments, and new ones keep coming.
    const std::string suffix = common.one_in(2) ? "" : " of " + std::to_string(round);
    calls.emplace_back(common, "call " + std::to_string(count) + suffix, engine.size(), joined);
  }

  Random own(scramble(scramble(seed, round), engine.rank()));
  own.shuffle(calls);
  std::vector<std::vector<const RandomCall*>> shares(1 + own.below(kMostThreads));
  for (const RandomCall& call : calls) {
    if (call.involves(engine.rank())) shares[own.below(std::ssize(shares))].push_back(&call);
  }
  std::vector<std::jthread> threads;
  for (const auto& share : std::span(shares).subspan(1)) {
    threads.emplace_back(run_calls, std::cref(engine), share, Random(own.below(1L << 62)));
  }
  run_calls(engine, shares.front(), own);
  threads.clear();
  if (joined >= 0) engine.join().wait();
  return std::ssize(calls);
}

bool all_agree(const Engine& engine, bool opinion) {
  const Tensor flag = make_tensor(DType::Bool, {}, opinion ? 1 : 0);
  engine.plain().allreduce(flag, {.name = "go on", .op = ReduceOp::Min}).wait();
  return load(flag, 0) != 0;
}

struct Footprint {
  std::int64_t private_kib = 0;
  std::int64_t shared_kib = 0;
  std::int64_t descriptors = 0;
  std::int64_t threads = 0;

  static Footprint now() {
    malloc_trim(0);
    Footprint footprint;
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word;) {
      if (word == "RssAnon:") status >> footprint.private_kib;
      if (word == "RssShmem:") status >> footprint.shared_kib;
      if (word == "Threads:") status >> footprint.threads;
    }
    footprint.descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    return footprint;
  }

  friend std::ostream& operator<<(std::ostream& out, const Footprint& of) {
    return out << of.private_kib << " KiB private, " << of.shared_kib << " KiB shared, "
               << of.descriptors << " descriptors, " << of.threads << " threads";
  }
};

void soak(const Engine& engine, std::uint64_t seed, std::chrono::milliseconds duration) {
  // Else glibc raises this after the first large tensor, and malloc_trim leaves the free tops of
  // the threads' heaps alone.
  mallopt(M_TRIM_THRESHOLD, 128 << 10);  // NOLINT(concurrency-mt-unsafe)
  const auto start = std::chrono::steady_clock::now();
  std::int64_t round = 0;
  std::int64_t calls = 0;
  const auto run_until = [&](std::chrono::milliseconds end) {
    while (all_agree(
        engine, std::chrono::steady_clock::now() < start + end && !testing::Test::HasFailure())) {
      calls += run_round(engine, seed, round++);
    }
    return Footprint::now();
  };
  // Buffers and tables reach their sizes first.
  const Footprint warm = run_until(duration / 4);
  const Footprint last = run_until(duration);
  std::cout << "rank " << engine.rank() << ": " << calls << " calls; from " << warm << " to "
            << last << '\n';
  EXPECT_LE(last.private_kib, warm.private_kib + 2048);
  // The arena keeps the pages of its fullest moment.
  EXPECT_LE(last.shared_kib, warm.shared_kib + 16384L * engine.local_size());
  EXPECT_EQ(last.descriptors, warm.descriptors);
  EXPECT_LE(last.threads, warm.threads + kMostThreads);
}

TEST_P(Conformance, RunsRandomCollectives) {
  run([](const Engine& engine) {
    const std::uint64_t seed = setting("SOAK_SEED", 1);
    if (const std::int64_t seconds = setting("SOAK_SECONDS", 0); seconds > 0) {
      return soak(engine, seed, std::chrono::seconds(seconds));
    }
    for (int round = 0; round < 6 && all_agree(engine, true); ++round) {
      run_round(engine, seed, round);
    }
  });
}

}  // namespace
}  // namespace roundel::test
