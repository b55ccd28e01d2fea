#include "bench/measure.hpp"

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>
#include <vector>

#include <mpi.h>

#include "core/byte_count.hpp"
#include "core/fail.hpp"

namespace roundel::bench {
namespace {

using Clock = std::chrono::steady_clock;

/// The contenders take turns this often, so that a change in the machine's speed hits all alike.
constexpr int kTurns = 4;

template <class T>
struct Contender {
  std::span<T> values;
  std::function<void()> barrier;
  std::function<void()> allreduce;
  std::vector<double> seconds{};

  /// Each run sums the results of the one before, which zeros survive unchanged.
  void time(int warmup, int runs) {
    std::fill(values.begin(), values.end(), T{});
    for (int run = -warmup; run < runs; ++run) {
      barrier();
      const Clock::time_point start = Clock::now();
      allreduce();
      if (run >= 0) seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }

  std::int64_t count_wrong(int rank, int size) {
    const auto value = [](std::size_t index, int of_rank) { return (index + of_rank) % 251; };
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<T>(value(i, rank));
    allreduce();
    std::array<std::size_t, 251> expected{};
    for (std::size_t i = 0; i < expected.size(); ++i) {
      for (int other = 0; other < size; ++other) expected[i] += value(i, other);
    }
    std::int64_t wrong = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      wrong += values[i] != static_cast<T>(expected[i % expected.size()]) ? 1 : 0;
    }
    return wrong;
  }

  Timing conclude(int rank, int size) {
    std::int64_t wrong = count_wrong(rank, size);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, seconds.data(), static_cast<int>(seconds.size()), MPI_DOUBLE,
                  MPI_MAX, MPI_COMM_WORLD);
    std::sort(seconds.begin(), seconds.end());
    return {seconds[seconds.size() / 2], wrong};
  }
};

template <class T>
Row measure_as(const Engine& engine, const Options& options, std::size_t bytes,
               MPI_Datatype mpi_type) {
  const std::size_t count = bytes / sizeof(T);
  std::vector<T> ordinary(count);
  const Tensor plain{ordinary.data(), options.dtype, {static_cast<std::int64_t>(count)}};
  const Tensor arena = engine.empty(plain.shape, options.dtype);
  const int placed = engine.in_arena(arena) ? 1 : 0;
  int all_placed = 0;
  MPI_Allreduce(&placed, &all_placed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (all_placed == 0) {
    detail::fail(ErrorCode::OutOfMemory, "{} do not fit the arena: raise ROUNDEL_ARENA_SIZE",
                 detail::format_byte_count(bytes));
  }

  const auto barrier = [&] { engine.barrier().wait(); };
  const auto sum = [&](const Tensor& t) { engine.allreduce(t, {.op = ReduceOp::Sum}).wait(); };
  std::array<Contender<T>, kContenders.size()> contenders{{
      {ordinary, barrier, [&] { sum(plain); }},
      {{static_cast<T*>(arena.data), count}, barrier, [&] { sum(arena); }},
      {ordinary, [] { MPI_Barrier(MPI_COMM_WORLD); },
       [&] {
         MPI_Allreduce(MPI_IN_PLACE, ordinary.data(), static_cast<int>(count), mpi_type, MPI_SUM,
                       MPI_COMM_WORLD);
       }},
  }};

  const auto by_size = std::clamp<std::size_t>(256 * detail::kMiB / bytes, 12, 400);
  Row row{bytes, options.iterations > 0 ? options.iterations : static_cast<int>(by_size)};
  for (int turn = 0; turn < kTurns; ++turn) {
    const int runs = row.iterations / kTurns + (turn < row.iterations % kTurns ? 1 : 0);
    if (runs == 0) break;
    for (Contender<T>& contender : contenders) contender.time(options.warmup, runs);
  }
  for (std::size_t index = 0; index < contenders.size(); ++index) {
    row.timings[index] = contenders[index].conclude(engine.rank(), engine.size());
  }
  return row;
}

}  // namespace

Row measure(const Engine& engine, const Options& options, std::size_t bytes) {
  switch (options.dtype) {
    case DType::Float64: return measure_as<double>(engine, options, bytes, MPI_DOUBLE);
    case DType::Int32: return measure_as<std::int32_t>(engine, options, bytes, MPI_INT32_T);
    case DType::Int64: return measure_as<std::int64_t>(engine, options, bytes, MPI_INT64_T);
    default: return measure_as<float>(engine, options, bytes, MPI_FLOAT);
  }
}

}  // namespace roundel::bench
