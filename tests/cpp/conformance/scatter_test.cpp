// Alltoall and reducescatter.

#include <cstring>
#include <numeric>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using RowsBetween = std::function<std::int64_t(int source, int destination)>;

Tensor tensor_in(const Engine& engine, bool arena, DType dtype, std::vector<std::int64_t> shape,
                 const Values& values) {
  return arena ? fill(engine.empty(std::move(shape), dtype), values)
               : make_tensor(dtype, std::move(shape), values);
}

std::vector<std::int64_t> splits_of(const Engine& engine, int source, const RowsBetween& rows) {
  std::vector<std::int64_t> splits(engine.size());
  for (int rank = 0; rank < engine.size(); ++rank) splits[rank] = rows(source, rank);
  return splits;
}

Work start_alltoall(const Engine& engine, const RowsBetween& rows, std::int64_t width, bool arena) {
  const std::vector<std::int64_t> splits = splits_of(engine, engine.rank(), rows);
  const std::int64_t total = std::reduce(splits.begin(), splits.end());
  return engine.alltoall(
      tensor_in(engine, arena, DType::Int32, {total, width}, noise(engine.rank())),
      {.splits = splits});
}

void check_alltoall(const Engine& engine, const Work& work, const RowsBetween& rows,
                    std::int64_t width) {
  std::int64_t done = 0;
  for (int source = 0; source < engine.size(); ++source) {
    const std::vector<std::int64_t> splits = splits_of(engine, source, rows);
    const std::int64_t first = std::reduce(splits.begin(), splits.begin() + engine.rank());
    const std::int64_t count = splits[engine.rank()];
    EXPECT_EQ(work.received_splits()[source], count);
    EXPECT_TRUE(
        holds(part_of(work.wait(), done * width, count * width), noise(source, first * width)))
        << source;
    done += count;
  }
  EXPECT_THAT(work.wait().shape, testing::ElementsAre(done, width));
}

TEST_P(Conformance, ExchangesUnevenSplitsAloneAndFused) {
  const std::vector<std::pair<RowsBetween, std::int64_t>> cases{
      {[](int, int) { return 2; }, 3},
      {[](int, int) { return 0; }, 3},
      {[](int from, int to) { return from + to; }, 0},
      {[](int from, int to) { return scramble(from, to) % 4; }, 5},
      // One pair goes on for several rounds after the others have finished.
      {[](int from, int to) { return from == 1 && to == 0 ? 90'001 : 3000 / (1 + from + 2 * to); },
       7}};
  run([&](const Engine& engine) {
    for (const bool arena : {false, true}) {
      std::vector<Work> works;
      for (const auto& [rows, width] : cases) {
        check_alltoall(engine, start_alltoall(engine, rows, width, arena), rows, width);
      }
      works.reserve(cases.size());
      for (const auto& [rows, width] : cases)
        works.push_back(start_alltoall(engine, rows, width, arena));
      for (std::size_t index = 0; const auto& [rows, width] : cases)
        check_alltoall(engine, works[index++], rows, width);
    }
  });
}

TEST_P(Conformance, ExchangesEqualPartsIntoAGivenOutput) {
  run([](const Engine& engine) {
    const std::int64_t count = 4L * engine.size();
    const Tensor output = make_tensor(DType::Int8, {count}, -1);
    engine.alltoall(make_tensor(DType::Int8, {count}, noise(engine.rank())), output).wait();
    EXPECT_TRUE(
        holds(output, [&](std::size_t i) { return noise(i / 4, 4 * engine.rank())(i % 4); }));
    if (engine.size() == 1) return;
    EXPECT_THAT([&] { return engine.alltoall(part_of(output, 0, 1)); },
                throws(ErrorCode::InvalidArgument, "1 rows do not divide"));
  });
}

/// The first row and the number of rows that this rank gets.
std::pair<std::int64_t, std::int64_t> own_rows(const Engine& engine, std::int64_t rows) {
  std::vector<std::int64_t> dealt(engine.size());
  for (std::int64_t row = 0; row < rows; ++row) ++dealt[row % engine.size()];
  return {std::reduce(dealt.begin(), dealt.begin() + engine.rank()), dealt[engine.rank()]};
}

TEST_P(Conformance, ScattersEveryDtypeWithEveryOp) {
  run([](const Engine& engine) {
    std::vector<DType> dtypes(kFloats.begin(), kFloats.end());
    dtypes.insert(dtypes.end(), kIntegers.begin(), kIntegers.end());
    for (const DType dtype : dtypes) {
      for (const ReduceOp op : kOps) {
        const RankValues values = small_values(dtype, op);
        for (const std::int64_t rows : {0, 1, 47}) {
          const Work work = engine.reducescatter(
              make_tensor(dtype, {rows, 3}, of_rank(values, engine.rank())), {.op = op});
          const auto share = own_rows(engine, rows);
          const Values all = reduced(values, engine.size(), op);
          EXPECT_THAT(work.wait().shape, testing::ElementsAre(share.second, 3));
          EXPECT_TRUE(holds(work.wait(), [&](std::size_t i) { return all(3 * share.first + i); }))
              << to_string(op);
        }
      }
    }
  });
}

TEST_P(Conformance, ScattersTheBitsOfAnAllreduce) {
  run([](const Engine& engine) {
    if (!engine.sums_in_order()) GTEST_SKIP() << "NCCL chooses the order";
    const std::int64_t rows = engine.size() > 5 ? 250'007 : 500'009;
    const Tensor input = make_tensor(DType::Float32, {rows}, [&](std::size_t i) {
      return static_cast<double>(scramble(engine.rank(), i) % 99991) / 77 - 600;
    });
    const auto copy = [&](bool arena) {
      Tensor tensor = engine.empty(input.shape, input.dtype);
      if (!arena) {
        const auto floats = std::make_shared<std::vector<float>>(rows);
        tensor = {.data = floats->data(), .shape = {rows}, .owner = floats};
      }
      std::memcpy(tensor.data, input.data, byte_size(input));
      return tensor;
    };
    const auto [first, count] = own_rows(engine, rows);
    for (const Compression compression : {Compression::None, Compression::Float16}) {
      const AllreduceOptions options{.prescale = 0.3, .compression = compression};
      const Work all = engine.allreduce(copy(true), options);
      const Tensor expected = part_of(all.wait(), first, count);
      for (const bool arena : {false, true}) {
        const Tensor whole = copy(arena);
        const Work group = engine.grouped_reducescatter({part_of(whole, 0, 5), whole}, {}, options);
        EXPECT_TRUE(same_bits(group.wait_all()[1], expected));
        engine.reducescatter(whole, part_of(whole, first, count), options).wait();
        EXPECT_TRUE(same_bits(part_of(whole, first, count), expected));
      }
    }
  });
}

}  // namespace
}  // namespace roundel::test
