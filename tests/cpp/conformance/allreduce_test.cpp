#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

Number ramp(int rank, std::size_t index) { return static_cast<Number>(index % 8191) * (rank + 1); }

TEST_P(Conformance, ReducesEveryDtypeWithEveryOp) {
  run([](const Engine& engine) {
    std::vector<DType> dtypes(kFloats.begin(), kFloats.end());
    dtypes.insert(dtypes.end(), kIntegers.begin(), kIntegers.end());
    for (const DType dtype : dtypes) {
      for (const ReduceOp op : kOps) {
        const RankValues values = small_values(dtype, op);
        for (const std::int64_t count : {3, 4201}) {
          const Tensor tensor = make_tensor(dtype, {count}, of_rank(values, engine.rank()));
          engine.allreduce(tensor, {.op = op}).wait();
          EXPECT_TRUE(holds(tensor, reduced(values, engine.size(), op))) << to_string(op);
        }
      }
    }
  });
}

TEST_P(Conformance, ReducesEverySizeInEveryKindOfMemory) {
  enum Memory { Heap, Arena, ArenaOnOddRanks, ArenaToHeap };
  run([](const Engine& engine) {
    for (const std::int64_t count : {0, 1, 63, 65, 2049, 70'001, 1'400'003}) {
      const Tensor original = make_tensor(DType::Float32, {count}, of_rank(ramp, engine.rank()));
      const Tensor expected =
          make_tensor(DType::Float32, {count}, reduced(ramp, engine.size(), ReduceOp::Sum));
      const std::size_t bytes = byte_size(original);
      const auto allocate = [&](bool arena) {
        if (arena) return engine.empty({count}, DType::Float32);
        const auto floats = std::make_shared<std::vector<float>>(count);
        return Tensor{.data = floats->data(), .shape = {count}, .owner = floats};
      };
      const auto equal = [&](const Tensor& left, const Tensor& right) {
        return bytes == 0 || std::memcmp(left.data, right.data, bytes) == 0;
      };
      for (const Memory memory : {Heap, Arena, ArenaOnOddRanks, ArenaToHeap}) {
        SCOPED_TRACE(testing::Message() << count << " elements, memory " << memory);
        const bool arena = memory == ArenaOnOddRanks ? engine.rank() % 2 == 1 : memory != Heap;
        const Tensor input = allocate(arena);
        const Tensor output = allocate(arena && memory != ArenaToHeap);
        EXPECT_EQ(engine.in_arena(input), arena);
        if (bytes > 0) std::memcpy(input.data, original.data, bytes);

        engine.allreduce(input, output, {.op = ReduceOp::Sum}).wait();
        EXPECT_TRUE(equal(output, expected));
        EXPECT_TRUE(equal(input, original));
        engine.allreduce(input, {.op = ReduceOp::Sum}).wait();
        EXPECT_TRUE(equal(input, expected));
      }
    }
  });
}

TEST_P(Conformance, ReducesBoolAsOrAndAnd) {
  run([](const Engine& engine) {
    const RankValues values = [](int rank, std::size_t i) -> Number { return (i >> rank) & 1; };
    for (const ReduceOp op : {ReduceOp::Sum, ReduceOp::Max, ReduceOp::Product, ReduceOp::Min}) {
      const Tensor tensor = make_tensor(DType::Bool, {2048}, of_rank(values, engine.rank()));
      engine.allreduce(tensor, {.op = op}).wait();
      EXPECT_TRUE(holds(tensor, reduced(values, engine.size(), op))) << to_string(op);
    }
  });
}

TEST_P(Conformance, ScalesBeforeAndAfter) {
  run([](const Engine& engine) {
    for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Int8, DType::Int64}) {
      for (const ReduceOp op : {ReduceOp::Sum, ReduceOp::Average, ReduceOp::Max}) {
        const RankValues values = small_values(dtype, op);
        // An integer is truncated on each rank.
        const RankValues prescaled = [&](int rank, std::size_t index) {
          return as(dtype, -0.5 * values(rank, index));
        };
        const Tensor tensor = make_tensor(dtype, {300}, of_rank(values, engine.rank()));
        engine.allreduce(tensor, {.op = op, .prescale = -0.5, .postscale = 2}).wait();
        const Values unscaled = reduced(prescaled, engine.size(), op);
        EXPECT_TRUE(holds(tensor, [&](std::size_t i) { return 2 * unscaled(i); })) << to_string(op);
      }
    }
  });
}

TEST_P(Conformance, AveragesExtremeIntegersExactly) {
  run([](const Engine& engine) {
    for (const DType dtype : kIntegers) {
      const int bits = static_cast<int>(8 * size_of(dtype)) - (is_unsigned(dtype) ? 0 : 1);
      const Number highest = std::ldexp(1.0L, bits) - 1;
      const Number lowest = is_unsigned(dtype) ? 0 : -highest - 1;
      const std::array<Number, 3> extremes{highest, lowest, std::min(highest, 0x1p53L + 1)};
      const Values values = [&](std::size_t index) { return extremes[index % 3]; };
      // Long enough that the wide partial results fill several chunks.
      const Tensor tensor = make_tensor(dtype, {dtype == DType::Int64 ? 140'000 : 3}, values);
      engine.allreduce(tensor).wait();
      EXPECT_TRUE(holds(tensor, values));
    }
  });
}

TEST_P(Conformance, WrapsIntegerSumsThatDoNotFit) {
  run([](const Engine& engine) {
    const Tensor tensor = make_tensor(DType::Int32, {100}, 2'000'000'000);
    engine.allreduce(tensor, {.op = ReduceOp::Sum}).wait();
    EXPECT_TRUE(holds(tensor, 2e9L * engine.size()));
  });
}

TEST_P(Conformance, AveragesFloat16WhoseSumWouldOverflow) {
  run([](const Engine& engine) {
    const Tensor tensor = make_tensor(DType::Float16, {100}, 49152);
    engine.allreduce(tensor).wait();
    EXPECT_TRUE(holds(tensor, 49152));
  });
}

TEST_P(Conformance, PassesOnANanFromAnyRank) {
  run([](const Engine& engine) {
    for (const DType dtype : kFloats) {
      for (const ReduceOp op : kOps) {
        const Tensor tensor = make_tensor(dtype, {engine.size()}, 1);
        store(tensor, engine.rank(), NAN);
        engine.allreduce(tensor, {.op = op}).wait();
        EXPECT_TRUE(holds(tensor, NAN)) << to_string(op);
      }
    }
  });
}

/// The documented order: ranks within each host in float32, and then the hosts.
Number ordered_sum(const std::vector<int>& hosts, DType dtype, const RankValues& values,
                   std::size_t index) {
  std::vector<float> partials(*std::max_element(hosts.begin(), hosts.end()) + 1);
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    partials[hosts[rank]] += static_cast<float>(values(rank, index));
  }
  float total = 0;
  for (const float partial : partials) total += static_cast<float>(as(dtype, partial));
  return total;
}

TEST_P(Conformance, RoundsInRankOrderWhereverAnElementLies) {
  std::vector<int> placement = GetParam().hosts;
  if (const char* shared = std::getenv("ROUNDEL_SHARED_MEMORY"); shared && *shared == '0') {
    std::iota(placement.begin(), placement.end(), 0);
  }
  run([&](const Engine& engine) {
    if (!engine.sums_in_order()) GTEST_SKIP() << "NCCL chooses the order";
    // GPUs fold all ranks in one go.
    const std::vector<int> hosts = engine.on_device() ? std::vector(engine.size(), 0) : placement;
    for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
      const RankValues values = [&](int rank, std::size_t index) {
        const std::uint64_t bits = scramble(rank, index);
        return as(dtype, std::ldexp(static_cast<double>(bits % 99991) - 50000, -6 - (bits >> 60)));
      };
      for (const std::int64_t count : {37, 9001}) {
        for (const bool arena : {false, true}) {
          const Values mine = of_rank(values, engine.rank());
          const Tensor tensor =
              arena ? fill(engine.empty({count}, dtype), mine) : make_tensor(dtype, {count}, mine);
          engine.allreduce(tensor, {.op = ReduceOp::Sum}).wait();
          EXPECT_TRUE(
              holds(tensor, [&](std::size_t i) { return ordered_sum(hosts, dtype, values, i); }));
        }
      }
    }
  });
}

}  // namespace
}  // namespace roundel::test
