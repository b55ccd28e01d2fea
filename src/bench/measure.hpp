#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bench/collective.hpp"
#include "bench/options.hpp"
#include "roundel/engine.hpp"

namespace roundel::bench {

struct Timing {
  Implementation implementation = Implementation::Roundel;
  /// The median over the runs of the slowest rank's time.
  double seconds = 0;
  /// The number of wrong elements on all ranks together.
  std::int64_t wrong = 0;
  /// All calls, timed or not, for tools that count the bytes on a link.
  std::int64_t calls = 0;
};

struct Row {
  Collective collective = Collective::Allreduce;
  std::size_t bytes = 0;
  int iterations = 0;
  std::vector<Timing> timings{};
};

/// All ranks call it together, and get the same row.
Row measure(const Engine& engine, const Options& options, const Problem& problem);

}  // namespace roundel::bench
