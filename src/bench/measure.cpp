#include "bench/measure.hpp"

#include <algorithm>
#include <chrono>

#include "bench/check.hpp"
#include "bench/runner.hpp"
#include "transport/mpi/library/mpi.hpp"
#include "util/time.hpp"

namespace roundel::bench {

using detail::Mpi;
using detail::mpi;

namespace {

using Clock = std::chrono::steady_clock;

/// The implementations alternate this many times, so that a change in the machine's speed affects
/// them all equally.
constexpr int kTurns = 4;
/// The most runs in one turn, if a time budget sets their number. More would not steady the median.
constexpr int kMaxRunsInTurn = 100;

double seconds_since(Clock::time_point start) { return detail::to_seconds(Clock::now() - start); }

struct RunCounts {
  int warmup = 0;
  int runs = 0;
};

void run_iterations(Runner& runner, RunCounts counts) {
  for (int run = -counts.warmup; run < counts.runs; ++run, ++runner.calls) {
    runner.barrier();
    const Clock::time_point start = Clock::now();
    runner.call();
    if (run >= 0) runner.seconds.push_back(seconds_since(start));
  }
}

Timing conclude(Runner& runner, const Problem& problem, int rank, Compression compression) {
  const Call counted = [&] {
    ++runner.calls;
    runner.checked_call();
  };
  std::int64_t wrong =
      problem.collective == Collective::Barrier
          ? count_early_leavers(rank, problem.ranks, counted)
          : count_wrong_elements(problem, rank, compression, runner.buffers, counted);
  std::vector<double>& seconds = runner.seconds;
  mpi().allreduce(&wrong, 1, DType::Int64, Mpi::Op::Sum, mpi().world());
  mpi().allreduce(seconds.data(), static_cast<int>(seconds.size()), DType::Float64, Mpi::Op::Max,
                  mpi().world());
  std::sort(seconds.begin(), seconds.end());
  return {runner.implementation, seconds[seconds.size() / 2], wrong, runner.calls};
}

/// Runs each implementation in turn. Returns the slowest rank's seconds, so that all ranks choose
/// the same counts for the next turn.
double take_turn(std::vector<Runner>& runners, RunCounts counts) {
  const Clock::time_point start = Clock::now();
  for (Runner& runner : runners) run_iterations(runner, counts);
  double seconds = seconds_since(start);
  mpi().allreduce(&seconds, 1, DType::Float64, Mpi::Op::Max, mpi().world());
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
    RunCounts counts{static_cast<int>(std::min<double>(warmup, affordable / 2))};
    counts.runs = static_cast<int>(std::min<double>(affordable - counts.warmup, kMaxRunsInTurn));
    const double taken = take_turn(runners, counts);
    seconds -= taken;
    run_seconds = taken / (counts.warmup + counts.runs);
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
        conclude(runner, problem, engine.rank(), options.compression_of(problem.collective)));
  }
  return row;
}

}  // namespace roundel::bench
