#include <algorithm>
#include <cfenv>
#include <numeric>
#include <random>
#include <thread>

#include <gtest/gtest.h>

#include "support/thread_job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using Bits = std::vector<std::string>;

/// Reduces the same inexact values in an order, timing, memory and float mode that `seed` picks.
Bits reduce_all(const Engine& engine, unsigned seed) {
  constexpr int kTensors = 48;
  std::mt19937 random(seed * 100 + engine.rank());
  std::vector<Tensor> tensors;
  for (int id = 0; id < kTensors; ++id) {
    const DType dtype = kFloats[id % kFloats.size()];
    const auto count = static_cast<std::int64_t>(scramble(id, 0) % (id % 7 == 0 ? 30'000 : 300));
    const Values values = [&](std::size_t index) {
      return static_cast<Number>(scramble(id * 100 + engine.rank(), index) % 20011) / 7001 - 1;
    };
    tensors.push_back(scramble(seed, id) % 2 == 0 ? fill(engine.empty({count}, dtype), values)
                                                  : make_tensor(dtype, {count}, values));
  }
  std::vector<int> order(kTensors);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  std::fesetround(random() % 2 == 0 ? FE_TONEAREST : FE_UPWARD);
  std::vector<Work> works;
  for (const int id : order) {
    const ReduceOp op = id % 3 == 0 ? ReduceOp::Product : ReduceOp::Average;
    works.push_back(engine.allreduce(tensors[id], {std::to_string(id), op, 0.7, 1.3}));
    if (random() % 8 == 0) static_cast<void>(works.back().wait_for(std::chrono::microseconds(300)));
  }
  for (const Work& work : works) work.wait();
  std::fesetround(FE_TONEAREST);

  Bits bits;
  for (const Tensor& t : tensors) bits.emplace_back(static_cast<char*>(t.data), byte_size(t));
  return bits;
}

TEST(Reproducibility, NeitherTimingNorFusionChangesABit) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 1, 1, 2}, {0, 0, 1, 1}}) {
    std::vector<Bits> results;
    for (unsigned seed = 0; const std::size_t threshold : {0, 1000, 70'000, 1 << 27, 1 << 27}) {
      const std::size_t first = results.size();
      results.resize(first + hosts.size());
      const auto config = [&](int) { return detail::Config{.fusion_threshold = threshold}; };
      ThreadJob{.hosts = hosts, .config = config}.run(
          [&](const Engine& engine) { results[first + engine.rank()] = reduce_all(engine, seed); });
      ++seed;
    }
    EXPECT_EQ(std::count(results.begin(), results.end(), results.front()), results.size());
  }
}

}  // namespace
}  // namespace roundel::test
