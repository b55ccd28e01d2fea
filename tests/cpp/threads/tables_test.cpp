#include <unistd.h>

#include <filesystem>
#include <random>

#include "roundel/sparse.hpp"
#include "sparse/table/kernels.hpp"
#include "support/job.hpp"
#include "support/thread_job.hpp"

namespace roundel::test {
namespace {

using namespace sparse;
using testing::FloatNear;
using testing::Pointwise;

constexpr std::int64_t kRows = 41;
constexpr std::int64_t kWidth = 19;
constexpr int kBags = 6;
constexpr int kIdsInABag = 3;

Tensor view(std::vector<std::int64_t>& values) {
  return {values.data(), DType::Int64, {std::ssize(values)}};
}

std::vector<float> floats(const Tensor& tensor) {
  const auto* const first = static_cast<float*>(tensor.data);
  return {first, first + tensor.shape[0] * kWidth};
}

void on_ranks(std::vector<int> hosts,
              const std::function<void(const Engine&, const Context&)>& body) {
  ThreadJob{std::move(hosts)}.run([&](const Engine& engine) { body(engine, Context(engine)); });
}

/// The ids of all ranks' bags in a step.
std::vector<std::int64_t> ids_in(int step) {
  std::mt19937 random(step);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::int64_t> ids(kBags * kIdsInABag);
  for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % kRows);
  return ids;
}

/// On half the sum of the squares of the bags' sums, which `sharers` ranks share.
void train(const Context& context, const Table& table, int step, int rank, int sharers) {
  const std::vector<std::int64_t> all = ids_in(step);
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> offsets{0};
  for (int bag = rank; bag < kBags; bag += sharers) {
    ids.insert(ids.end(), &all[bag * kIdsInABag], &all[bag * kIdsInABag] + kIdsInABag);
    offsets.push_back(std::ssize(ids));
  }
  const Lookup lookup = context.lookup({{table, view(ids), Pooling::Sum, view(offsets)}});
  lookup.backward({lookup.finish().front()}).finish();
  context.step({{table, 0.1}});
}

/// What SGD makes of the rows in those steps.
std::vector<float> expected_after(std::vector<float> rows, int steps) {
  for (int step = 0; step < steps; ++step) {
    const std::vector<std::int64_t> ids = ids_in(step);
    const std::vector<float> before = rows;
    for (int to = 0; to < std::ssize(ids); ++to) {
      for (int from = to - to % kIdsInABag, end = from + kIdsInABag; from < end; ++from) {
        for (int at = 0; at < kWidth; ++at) {
          rows[ids[to] * kWidth + at] -= 0.1F * before[ids[from] * kWidth + at];
        }
      }
    }
  }
  return rows;
}

TEST(Tables, TrainAsOneRankWouldWhileTheLastHasJoined) {
  for (const std::vector<int>& hosts : {std::vector{0, 0}, {0, 0, 1, 1}}) {
    on_ranks(hosts, [](const Engine& engine, const Context& context) {
      for (const char* placement : {"rows", "rank:1", "replicated"}) {
        const Table table = context.create({.rows = kRows,
                                            .width = kWidth,
                                            .placement = Placement::parse(placement),
                                            .optimizer = {Optimizer::Kind::Sgd}});
        const std::vector<float> start = floats(context.gather(table).values);
        const int sharers = engine.size() - 1;
        for (int step = 0; step < 3 && engine.rank() < sharers; ++step) {
          train(context, table, step, engine.rank(), sharers);
        }
        const Work joined = engine.join();
        context.serve();
        joined.wait();
        EXPECT_THAT(floats(context.gather(table).values),
                    Pointwise(FloatNear(1e-5), expected_after(start, 3)));
      }
    });
  }
}

TEST(Tables, GoOnFromACheckpointOnOtherRanks) {
  const auto folder =
      std::filesystem::temp_directory_path() / ("roundel-" + std::to_string(getpid()));
  const auto run = [&](std::vector<int> hosts, int first, int end) {
    std::vector<float> rows;
    on_ranks(std::move(hosts), [&](const Engine& engine, const Context& context) {
      const Table table =
          context.create({.width = kWidth,
                          .optimizer = {Optimizer::Kind::Adam, 1e-3},
                          .retention = {2, 16, Retention::Eviction::LeastFrequent, 3}});
      if (first > 0) Checkpoint(context, folder).load({{"t", table}});
      for (int step = first; step < end; ++step) {
        train(context, table, step, engine.rank(), engine.size());
      }
      save(context, folder, {{"t", table}});
      const Rows whole = context.gather(table);
      if (engine.rank() == 0) rows = floats(whole.values);
    });
    return rows;
  };
  const std::vector<float> expected = run({0}, 0, 9);
  ASSERT_GE(std::ssize(expected), 15 * kWidth);
  run({0, 0}, 0, 3);
  run({0, 1, 1}, 3, 6);
  EXPECT_THAT(run({0}, 6, 9), Pointwise(FloatNear(1e-4), expected));
  std::filesystem::remove_all(folder);
}

TEST(Tables, ThePlannerEvensOutWhatRowsAloneWouldNot) {
  on_ranks({0, 0, 0}, [](const Engine& engine, const Context& context) {
    std::int64_t own_rows = 0;
    for (int count = 0; count < 6; ++count) {
      own_rows += context.create({.rows = 1, .width = 64}).local_size();
    }
    EXPECT_EQ(own_rows, 2) << "on rank " << engine.rank();
    EXPECT_EQ(context.create({.rows = 30'000, .width = 64, .external = true}).local_size(), 10'000);
  });
}

#if defined(__x86_64__)
TEST(Tables, AllInstructionSetsGiveTheSameBits) {
  using namespace sparse::detail;
  const auto results_of = [](const Kernels& set) {
    constexpr std::size_t kOddWidth = 53;
    std::vector<float> values(4 * kOddWidth);
    const auto row = [&](int index) { return &values[index * kOddWidth]; };
    set.normal(row(0), kOddWidth, 1);
    set.uniform(row(3), kOddWidth, 2);
    std::vector<std::uint16_t> narrow(kOddWidth, 0x3c01);
    for (const RowKernels* format : {&set.float32, &set.bfloat16, &set.float16}) {
      void* const stored = format == &set.float32 ? static_cast<void*>(row(0)) : narrow.data();
      const Update update{stored, row(1), row(2), row(3), 7};
      for (const auto updater :
           {format->sgd, format->adagrad, format->rowwise_adagrad, format->adam, format->ftrl,
            format->momentum, format->nesterov, format->adamax, format->adadelta}) {
        std::fill(row(1), row(3), 0.1F);
        updater(&update, 1, kOddWidth, {0.3F, 0.7F, 1e-3F, 0.1F, 0.01F});
      }
      const RowCopy widening{row(0), stored, 0.5F, true};
      format->move(&widening, 1, kOddWidth);
    }
    const RowCopy move{row(3), row(0), static_cast<float>(set.dot(row(0), row(1), kOddWidth)),
                       true};
    set.float32.move(&move, 1, kOddWidth);
    return values;
  };
  EXPECT_EQ(results_of(kernels()), results_of(baseline::kKernels));
  if (__builtin_cpu_supports("avx2")) {
    EXPECT_EQ(results_of(avx2::kKernels), results_of(baseline::kKernels));
  }
}
#endif

}  // namespace
}  // namespace roundel::test
