#include "bench/measure.hpp"

#include <algorithm>
#include <chrono>
#include <memory>

#include <mpi.h>

#include "bench/calls.hpp"
#include "bench/check.hpp"
#include "core/byte_count.hpp"
#include "core/fail.hpp"

namespace roundel::bench {
namespace {

using Clock = std::chrono::steady_clock;

/// The contenders take turns this often, so that a change in the machine's speed hits all alike.
constexpr int kTurns = 4;
/// Under a time budget. More would not steady the median further.
constexpr int kMaxRunsInTurn = 100;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Turn {
  int warmup = 0;
  int runs = 0;
};

struct Runner {
  Contender contender;
  Buffers buffers;
  Call barrier;
  Call call;
  std::int64_t calls = 0;
  std::vector<double> seconds{};

  void take(Turn turn) {
    for (int run = -turn.warmup; run < turn.runs; ++run, ++calls) {
      barrier();
      const Clock::time_point start = Clock::now();
      call();
      if (run >= 0) seconds.push_back(seconds_since(start));
    }
  }

  Timing conclude(const Problem& problem, int rank, Compression compression) {
    const Call counted = [this] {
      ++calls;
      call();
    };
    std::int64_t wrong = problem.collective == Collective::Barrier
                             ? count_early_leavers(rank, problem.ranks, counted)
                             : count_wrong_elements(problem, rank, compression, buffers, counted);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, seconds.data(), static_cast<int>(seconds.size()), MPI_DOUBLE,
                  MPI_MAX, MPI_COMM_WORLD);
    std::sort(seconds.begin(), seconds.end());
    return {contender, seconds[seconds.size() / 2], wrong, calls};
  }
};

Tensor on_heap(std::size_t elements, DType dtype) {
  auto bytes = std::make_shared<std::vector<std::byte>>(elements * size_of(dtype));
  return {bytes->data(), dtype, {static_cast<std::int64_t>(elements)}, {}, bytes};
}

Tensor in_arena(const Engine& engine, std::size_t elements, DType dtype) {
  Tensor tensor = engine.empty({static_cast<std::int64_t>(elements)}, dtype);
  int placed = engine.in_arena(tensor) ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &placed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (placed == 0) {
    detail::fail(ErrorCode::OutOfMemory,
                 "{} do not fit the arena: raise ROUNDEL_ARENA_SIZE, or give --only roundel,mpi",
                 detail::format_byte_count(byte_size(tensor)));
  }
  std::fill_n(static_cast<std::byte*>(tensor.data), byte_size(tensor), std::byte{});
  return tensor;
}

/// All hold zeros, which survive being summed in place run after run.
Buffers make_buffers(const Problem& problem, auto&& allocate) {
  const Tensor input = allocate(problem.inputs());
  return {input, problem.in_place() ? input : allocate(problem.outputs())};
}

std::vector<Runner> make_runners(const Engine& engine, const Options& options,
                                 const Problem& problem) {
  const Collective collective = problem.collective;
  const Buffers ordinary =
      make_buffers(problem, [&](std::size_t count) { return on_heap(count, options.dtype); });
  const auto from_arena = [&](std::size_t count) { return in_arena(engine, count, options.dtype); };
  std::vector<Runner> runners;
  for (const Contender contender : options.contenders_of(collective)) {
    if (contender == Contender::Mpi) {
      runners.push_back({contender, ordinary, mpi_call({Collective::Barrier, 0, problem.ranks}),
                         mpi_call(problem, ordinary)});
      continue;
    }
    const Buffers buffers =
        contender == Contender::Arena ? make_buffers(problem, from_arena) : ordinary;
    runners.push_back(
        {contender, buffers, roundel_call(engine, Collective::Barrier),
         roundel_call(engine, collective, buffers, options.compression_of(collective))});
  }
  return runners;
}

/// Gives the slowest rank's seconds, so that all ranks plan the next turn alike.
double take_turn(std::vector<Runner>& runners, Turn turn) {
  const Clock::time_point start = Clock::now();
  for (Runner& runner : runners) runner.take(turn);
  double seconds = seconds_since(start);
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

void run_exactly(std::vector<Runner>& runners, int iterations, int warmup) {
  for (int turn = 0; turn < std::min(kTurns, iterations); ++turn) {
    take_turn(runners, {warmup, iterations / kTurns + (turn < iterations % kTurns ? 1 : 0)});
  }
}

/// Each turn has one timed run at least, and gives at most half of its time to warming up.
void run_within(std::vector<Runner>& runners, double seconds, int warmup) {
  double run_seconds = take_turn(runners, {.warmup = 1});
  seconds -= run_seconds;
  for (int turns_left = kTurns; turns_left > 0; --turns_left) {
    const double affordable = std::max(seconds / turns_left / run_seconds, 1.0);
    Turn turn{static_cast<int>(std::min<double>(warmup, affordable / 2))};
    turn.runs = static_cast<int>(std::min<double>(affordable - turn.warmup, kMaxRunsInTurn));
    const double taken = take_turn(runners, turn);
    seconds -= taken;
    run_seconds = taken / (turn.warmup + turn.runs);
  }
}

}  // namespace

Row measure(const Engine& engine, const Options& options, const Problem& problem) {
  std::vector<Runner> runners = make_runners(engine, options, problem);
  if (options.iterations > 0) {
    run_exactly(runners, options.iterations, options.warmup);
  } else {
    run_within(runners, options.seconds, options.warmup);
  }
  Row row{problem.collective, problem.elements * size_of(options.dtype),
          static_cast<int>(runners.front().seconds.size())};
  for (Runner& runner : runners) {
    row.timings.push_back(
        runner.conclude(problem, engine.rank(), options.compression_of(problem.collective)));
  }
  return row;
}

}  // namespace roundel::bench
