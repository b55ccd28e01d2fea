#include <algorithm>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

TEST_P(Conformance, KnowsWhereEachRankSits) {
  const std::vector<int>& hosts = GetParam().hosts;
  const auto local_rank = [&](int rank) {
    return std::count(hosts.begin(), hosts.begin() + rank, hosts[rank]);
  };
  run([&](const Engine& engine) {
    ASSERT_EQ(engine.size(), hosts.size());
    const int self = engine.rank();
    int cross_rank = 0;
    int cross_size = 0;
    for (int rank = 0; rank < engine.size(); ++rank) {
      if (local_rank(rank) != local_rank(self)) continue;
      ++cross_size;
      if (hosts[rank] < hosts[self]) ++cross_rank;
    }
    EXPECT_EQ(engine.local_rank(), local_rank(self));
    EXPECT_EQ(engine.local_size(), std::count(hosts.begin(), hosts.end(), hosts[self]));
    EXPECT_EQ(engine.cross_rank(), cross_rank);
    EXPECT_EQ(engine.cross_size(), cross_size);
  });
}

TEST_P(Conformance, BroadcastsFromEveryRoot) {
  run([](const Engine& engine) {
    for (int root = 0; root < engine.size(); ++root) {
      for (const std::int64_t count : {0, 1, 1001, root == engine.size() - 1 ? 700'001 : 7}) {
        const Tensor input = make_tensor(DType::Float64, {count}, noise(engine.rank()));
        const Tensor output = make_tensor(DType::Float64, {count}, -1);
        engine.broadcast(input, output, {.root = root}).wait();
        EXPECT_TRUE(holds(output, noise(root)));
        EXPECT_TRUE(holds(input, noise(engine.rank())));
        engine.broadcast(input, {.root = root}).wait();
        EXPECT_TRUE(holds(input, noise(root)));
      }
    }
  });
}

TEST_P(Conformance, MovesAnyBitsOfEveryDtypeInOneBurst) {
  run([](const Engine& engine) {
    std::vector<std::pair<Work, Work>> works;
    const auto bytes_of = [](const Tensor& tensor) {
      return Tensor{tensor.data, DType::UInt8, {static_cast<std::int64_t>(byte_size(tensor))}};
    };
    const auto bits = [](std::size_t rank, std::size_t i) -> Number {
      return scramble(rank, i) % 256;
    };
    for (int code = 0; size_of(static_cast<DType>(code)) > 0; ++code) {
      const Tensor tensor = make_tensor(static_cast<DType>(code), {3, 11}, 0);
      fill(bytes_of(tensor), [&](std::size_t i) { return bits(engine.rank(), i); });
      works.emplace_back(engine.allgather(tensor),
                         engine.broadcast(tensor, make_tensor(tensor.dtype, tensor.shape, 0),
                                          {.root = code % engine.size()}));
    }
    EXPECT_EQ(works.size(), 15);
    for (std::size_t code = 0; const auto& [gather, broadcast] : works) {
      const std::size_t each = byte_size(broadcast.wait());
      EXPECT_TRUE(holds(bytes_of(broadcast.wait()),
                        [&](std::size_t i) { return bits(code % engine.size(), i); }));
      EXPECT_TRUE(
          holds(bytes_of(gather.wait()), [&](std::size_t i) { return bits(i / each, i % each); }));
      ++code;
    }
  });
}

void check_allgather(const Engine& engine, const std::function<std::int64_t(int)>& rows_of,
                     std::int64_t width) {
  const int self = engine.rank();
  const Work work =
      engine.allgather(make_tensor(DType::Int64, {rows_of(self), width}, noise(self)));
  const Tensor& output = work.wait();
  std::int64_t total = 0;
  for (int rank = 0; rank < engine.size(); ++rank) total += rows_of(rank);
  ASSERT_THAT(output.shape, testing::ElementsAre(total, width));
  auto* part = static_cast<std::int64_t*>(output.data);
  for (int rank = 0; rank < engine.size(); part += rows_of(rank++) * width) {
    EXPECT_TRUE(holds({part, DType::Int64, {rows_of(rank), width}}, noise(rank))) << rank;
  }
}

TEST_P(Conformance, GathersUnevenRows) {
  run([](const Engine& engine) {
    check_allgather(engine, [](int) { return 2; }, 3);
    check_allgather(engine, [](int rank) { return rank % 3; }, 5);
    check_allgather(engine, [](int) { return 0; }, 5);
    check_allgather(engine, [](int rank) { return rank + 1; }, 0);
    // The sources run out one after another, until a single host is left.
    check_allgather(engine, [](int rank) { return rank == 1 ? 90'001 : 20'000 / (rank + 1); }, 7);
  });
}

TEST_P(Conformance, GathersIntoAnOutputThatHoldsTheInput) {
  run([](const Engine& engine) {
    const std::int64_t each = 70'001;
    const Tensor output = make_tensor(DType::Int32, {each * engine.size()}, -1);
    engine
        .allgather(fill(part_of(output, each * engine.rank(), each), noise(engine.rank())), output)
        .wait();
    EXPECT_TRUE(holds(output, [](std::size_t i) { return noise(i / each)(i % each); }));

    // Only the rank whose output is too short fails.
    const bool fits = engine.rank() != 0;
    const Tensor other = make_tensor(DType::Int32, {engine.size() - (fits ? 0 : 1)}, -1);
    const Work work = engine.allgather(make_tensor(DType::Int32, {1}, 7), other, {"w"});
    if (!fits) {
      EXPECT_THAT([&] { work.wait(); },
                  throws(ErrorCode::InvalidArgument, "'w': the result is int32"));
    }
    EXPECT_TRUE(holds(fits ? work.wait() : other, fits ? 7 : -1));
  });
}

TEST_P(Conformance, GathersScalarsAsRows) {
  run([](const Engine& engine) {
    const Work work = engine.allgather(make_tensor(DType::Int32, {}, engine.rank()));
    EXPECT_THAT(work.wait().shape, testing::ElementsAre(engine.size()));
    EXPECT_TRUE(holds(work.wait(), [](std::size_t index) { return index; }));
  });
}

}  // namespace
}  // namespace roundel::test
