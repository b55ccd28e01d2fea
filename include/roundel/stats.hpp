#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace roundel {

/// What this rank's engine has done since init(). Later releases may add fields.
struct Stats {
  struct Totals {
    /// A group is one operation.
    std::uint64_t operations = 0;
    std::uint64_t tensors = 0;
    /// Of this rank's inputs, before any compression.
    std::uint64_t bytes = 0;
    /// The collectives that the operations were fused into.
    std::uint64_t batches = 0;
    /// Spent on carrying out those batches.
    double seconds = 0;
  };

  /// By name, such as "allreduce".
  std::map<std::string, Totals> collectives{};
  /// By rank: how long this rank's operations waited because that rank submitted them last.
  std::vector<double> seconds_waited{};
};

}  // namespace roundel
