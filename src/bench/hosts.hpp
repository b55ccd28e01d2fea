#pragma once

#include <string>
#include <vector>

namespace roundel::bench {

struct HostRanks {
  std::string name;
  std::vector<int> ranks;
};

/// All ranks call it together. A host is the ranks that MPI lets share memory, as for the engine,
/// so two may have one name. They come in the order of their lowest ranks.
std::vector<HostRanks> find_hosts();

}  // namespace roundel::bench
