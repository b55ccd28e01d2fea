#pragma once

#include <cstdint>
#include <vector>

#include "bench/calls.hpp"
#include "bench/options.hpp"

namespace roundel::bench {

/// One implementation, ready to run one problem.
struct Runner {
  Implementation implementation;
  /// In host memory.
  Buffers buffers;
  Call barrier;
  Call call;
  /// Like `call`, but reads and writes the host `buffers` even if `call` runs on a GPU.
  Call checked_call;
  std::int64_t calls = 0;
  std::vector<double> seconds{};
};

/// All ranks call it together.
std::vector<Runner> make_runners(const Engine& engine, const Options& options,
                                 const Problem& problem);

}  // namespace roundel::bench
