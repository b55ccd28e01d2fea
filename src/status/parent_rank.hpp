// A rank's child processes inherit the launcher's variables, so they could mistake themselves for
// that rank. The rank therefore sets a variable that marks them as its children.
#pragma once

#include <optional>

#include "status/rank_marker.hpp"

namespace roundel::detail {

struct RankPlace {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
  /// How many processes the launcher has started. The job may use only some of them.
  int processes = 1;
};

/// Tells the processes that this one starts from now on that it is this rank.
void announce_to_children(const RankPlace& place);

/// The rank that has started this process after its init(), directly or not.
std::optional<RankPlace> parent_rank();

}  // namespace roundel::detail
