#pragma once

#include <string>
#include <vector>

namespace roundel::bench {

struct HostRanks {
  std::string name;
  std::vector<int> ranks;
};

/// Groups the ranks by host, in the order of each host's lowest rank. As in the engine, a host is a
/// set of ranks that MPI lets share memory, so two hosts may have the same name. All ranks call it
/// together.
std::vector<HostRanks> find_hosts();

}  // namespace roundel::bench
