// Groups, compression, complex numbers and Adasum.

#include <cmath>
#include <numeric>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

TEST_P(Conformance, RunsAGroupOfMixedDtypesAsOneOperation) {
  run([](const Engine& engine) {
    const auto group = [&](std::int64_t extra_rows) {
      return std::vector{make_tensor(DType::Float64, {3 + extra_rows, 2}, noise(engine.rank())),
                         make_tensor(DType::Int16, {0}, 0),
                         make_tensor(DType::Int32, {9001 + extra_rows}, noise(engine.rank())),
                         make_tensor(DType::Float64, {1}, noise(engine.rank()))};
    };
    const RankValues values = [](int rank, std::size_t index) { return noise(rank)(index); };
    const int root = engine.size() - 1;
    const Stats before = engine.stats();
    const Work sums = engine.grouped_allreduce(group(0), {}, {.op = ReduceOp::Sum});
    const Work copies = engine.grouped_broadcast(group(0), group(0), {.root = root});
    const Work gathered = engine.grouped_allgather(group(engine.rank()));
    EXPECT_EQ(sums.wait_all().size(), 4);
    for (const Tensor& sum : sums.wait_all())
      EXPECT_TRUE(holds(sum, reduced(values, engine.size(), ReduceOp::Sum)));
    for (const Tensor& copy : copies.wait_all()) EXPECT_TRUE(holds(copy, noise(root)));
    for (std::int64_t rank = 0, done = 0; rank < engine.size(); done += 9001 + rank++) {
      EXPECT_TRUE(holds(part_of(gathered.wait_all()[2], done, 9001 + rank), noise(rank)));
    }
    EXPECT_TRUE(engine.grouped_allreduce({}).wait_all().empty());

    const Stats::Totals& earlier = before.collectives.at("broadcast");
    const Stats::Totals totals = engine.stats().collectives.at("broadcast");
    EXPECT_EQ(totals.operations - earlier.operations, 1);
    EXPECT_EQ(totals.tensors - earlier.tensors, 4);
    EXPECT_EQ(totals.bytes - earlier.bytes, 48 + 4 * 9001 + 8);
  });
}

TEST_P(Conformance, ReducesAGroupWithMoreTensorsThanASegmentCanList) {
  run([](const Engine& engine) {
    const Tensor all = fill(engine.empty({5000}, DType::Int32), [](std::size_t i) { return i; });
    std::vector<Tensor> group(5000);
    for (int index = 0; index < 5000; ++index) group[index] = part_of(all, index, 1);
    engine.grouped_allreduce(group, {}, {.op = ReduceOp::Sum}).wait();
    EXPECT_TRUE(holds(all, [&](std::size_t i) { return i * engine.size(); }));
  });
}

TEST_P(Conformance, CompressesAsIfTheTensorWereCastAndCastBack) {
  run([](const Engine& engine) {
    const Values values = [&](std::size_t i) {
      return static_cast<double>(scramble(engine.rank(), i) % 99991) / 64;
    };
    for (const auto& [compression, narrow, wide, count] :
         {std::tuple{Compression::Float16, DType::Float16, DType::Float32, 37},
          {Compression::Float16, DType::Float16, DType::Float64, 9001},
          {Compression::BFloat16, DType::BFloat16, DType::Float64, 1},
          {Compression::BFloat16, DType::BFloat16, DType::Float32, 300'007}}) {
      const Work cast = engine.allreduce(make_tensor(narrow, {count}, values));
      const Tensor& expected = cast.wait();
      for (const Tensor& tensor :
           {make_tensor(wide, {count}, values), fill(engine.empty({count}, wide), values)}) {
        const Tensor exact = make_tensor(DType::Int32, {1}, 100'001);
        engine.grouped_allreduce({tensor, exact}, {}, {.compression = compression}).wait();
        EXPECT_TRUE(holds(tensor, [&](std::size_t i) { return load(expected, i); }));
        EXPECT_TRUE(holds(exact, 100'001));
      }
    }
  });
}

TEST_P(Conformance, AddsComplexNumbers) {
  run([](const Engine& engine) {
    const RankValues values = small_values(DType::Float32, ReduceOp::Sum);
    const Tensor parts = make_tensor(DType::Float32, {202}, of_rank(values, engine.rank()));
    engine.allreduce({parts.data, DType::Complex64, {101}}, {.op = ReduceOp::Sum}).wait();
    EXPECT_TRUE(holds(parts, reduced(values, engine.size(), ReduceOp::Sum)));
  });
}

using Vector = std::vector<double>;

/// Computes Adasum by its definition, on whole vectors.
Vector adasum(std::vector<Vector> level) {
  const auto dot = [](const Vector& a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  while (level.size() > 1) {
    std::vector<Vector> next;
    for (std::size_t index = 0; index < level.size(); index += 2) {
      Vector& a = next.emplace_back(level[index]);
      if (index + 1 == level.size()) break;
      const Vector& b = level[index + 1];
      const double of_a = dot(a, a) == 0 ? 1 : 1 - dot(a, b) / (2 * dot(a, a));
      const double of_b = dot(b, b) == 0 ? 1 : 1 - dot(a, b) / (2 * dot(b, b));
      for (std::size_t i = 0; i < a.size(); ++i) a[i] = of_a * a[i] + of_b * b[i];
    }
    level = std::move(next);
  }
  return level.front();
}

void check_adasum(const Engine& engine, const Tensor& tensor, const RankValues& values,
                  double tolerance) {
  std::vector vectors(engine.size(), Vector(count_of(tensor)));
  for (int rank = 0; rank < engine.size(); ++rank) {
    for (std::size_t i = 0; i < vectors[rank].size(); ++i)
      vectors[rank][i] = static_cast<double>(values(rank, i));
  }
  const Vector expected = adasum(vectors);
  engine
      .allreduce(fill(tensor, of_rank(values, engine.rank())),
                 {.op = ReduceOp::Adasum, .postscale = 2})
      .wait();
  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double error = std::abs(static_cast<double>(load(tensor, i)) / 2 - expected[i]);
    worst = error <= worst ? worst : error;
  }
  EXPECT_LE(worst, tolerance) << to_string(tensor.dtype) << ' ' << expected.size();
}

TEST_P(Conformance, ComputesAdasumByItsDefinition) {
  run([](const Engine& engine) {
    const RankValues related = [](int rank, std::size_t i) {
      return noise(rank)(i) + noise(99)(i) - 70;
    };
    for (const auto& [dtype, tolerance] : {std::pair{DType::Float64, 1e-9},
                                           {DType::Float32, 1e-3},
                                           {DType::Float16, 0.5},
                                           {DType::BFloat16, 4.0}}) {
      for (const std::int64_t count : {0, 3, 1001})
        check_adasum(engine, make_tensor(dtype, {count}, 0), related, tolerance);
    }
    check_adasum(engine, engine.empty({engine.size() > 5 ? 9001 : 270'001}, DType::Float32),
                 related, 1e-3);
    const Tensor tensor = make_tensor(DType::Float64, {100}, 0);
    check_adasum(
        engine, tensor, [](int rank, std::size_t i) { return rank == 0 ? 0 : noise(rank)(i); },
        1e-9);
    check_adasum(
        engine, tensor,
        [](int rank, std::size_t i) { return (rank == 1 ? -1 : 1) * noise(rank / 2)(i); }, 1e-9);
  });
}

}  // namespace
}  // namespace roundel::test
