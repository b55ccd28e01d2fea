#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "bench/options.hpp"
#include "roundel/engine.hpp"

namespace roundel::bench {

/// Roundel on ordinary memory, Roundel in the arena, and MPI_Allreduce on ordinary memory.
constexpr std::array<std::string_view, 3> kContenders{"roundel", "arena", "mpi"};

struct Timing {
  /// The median over the runs of the slowest rank's time.
  double seconds = 0;
  /// Wrong elements on all ranks together.
  std::int64_t wrong = 0;
};

struct Row {
  std::size_t bytes = 0;
  int iterations = 0;
  std::array<Timing, kContenders.size()> timings{};
};

/// All ranks call it together, and get the same row.
Row measure(const Engine& engine, const Options& options, std::size_t bytes);

}  // namespace roundel::bench
