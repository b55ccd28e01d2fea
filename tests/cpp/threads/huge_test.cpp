#include <cstring>
#include <vector>

#include <gtest/gtest.h>

#include "support/thread_job.hpp"

namespace roundel::test {
namespace {

constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 12'345;
/// A prime, so that an offset that is off by a power of two meets another value.
constexpr std::int64_t kPeriod = 65'521;

std::vector<std::uint8_t> one_period(int factor) {
  std::vector<std::uint8_t> period(kPeriod);
  for (std::int64_t index = 0; index < kPeriod; ++index) period[index] = index % 83 * factor;
  return period;
}

void fill(void* data, int factor) {
  const std::vector<std::uint8_t> period = one_period(factor);
  for (std::int64_t at = 0; at < kCount; at += kPeriod) {
    std::memcpy(static_cast<char*>(data) + at, period.data(), std::min(kPeriod, kCount - at));
  }
}

bool holds(const void* data, int factor) {
  const std::vector<std::uint8_t> period = one_period(factor);
  for (std::int64_t at = 0; at < kCount; at += kPeriod) {
    const std::size_t bytes = std::min(kPeriod, kCount - at);
    if (std::memcmp(static_cast<const char*>(data) + at, period.data(), bytes) != 0) return false;
  }
  return true;
}

TEST(Huge, CollectivesReachPastTwoToThe31Elements) {
  ThreadJob{.hosts = {0, 0}}.run([](const Engine& engine) {
    const Tensor tensor = engine.empty({kCount}, DType::UInt8);
    EXPECT_TRUE(engine.in_arena(tensor));
    fill(tensor.data, engine.rank() + 1);
    engine.allreduce(tensor, {.op = ReduceOp::Sum}).wait();
    EXPECT_TRUE(holds(tensor.data, 3));

    fill(tensor.data, engine.rank() + 1);
    engine.broadcast(tensor, {.root = 1}).wait();
    EXPECT_TRUE(holds(tensor.data, 2));

    const Work work =
        engine.allgather({tensor.data, tensor.dtype, {engine.rank() == 0 ? kCount : 2}});
    const Tensor& gathered = work.wait();
    EXPECT_EQ(gathered.shape.front(), kCount + 2);
    EXPECT_TRUE(holds(gathered.data, 2));
    EXPECT_EQ(static_cast<std::uint8_t*>(gathered.data)[kCount + 1], 2);

    // This output is not in the arena, so the data passes through the staging buffers.
    engine.allreduce(tensor, {gathered.data, tensor.dtype, {kCount}}, {.op = ReduceOp::Sum}).wait();
    EXPECT_TRUE(holds(gathered.data, 4));

    const bool is_first = engine.rank() == 0;
    fill(tensor.data, engine.rank() + 1);
    const AlltoallOptions swap{.splits = {is_first ? 0 : kCount, is_first ? kCount : 0}};
    engine.alltoall(tensor, {gathered.data, tensor.dtype, {kCount}}, swap).wait();
    EXPECT_TRUE(holds(gathered.data, is_first ? 2 : 1));

    // There is one row, which goes to the first rank.
    const Tensor row{tensor.data, tensor.dtype, {1, kCount}};
    const Tensor share{gathered.data, tensor.dtype, {is_first ? 1 : 0, kCount}};
    engine.reducescatter(row, share, {.op = ReduceOp::Sum}).wait();
    EXPECT_TRUE(holds(gathered.data, is_first ? 3 : 1));
  });
}

}  // namespace
}  // namespace roundel::test
