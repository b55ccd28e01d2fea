#include "status/parent_rank.hpp"

#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include <fmt/format.h>

#include "os/environment.hpp"

namespace roundel::detail {

void announce_to_children(const RankPlace& place) {
  const std::string text =
      fmt::format("{} {} {} {} {} {} {} {}", getpid(), place.rank, place.size, place.local_rank,
                  place.local_size, place.cross_rank, place.cross_size, place.processes);
  hold_rank_marker(text);
  setenv(kParentRankVariable, text.c_str(), 1);
}

std::optional<RankPlace> parent_rank() {
  std::istringstream text(variable(kParentRankVariable));
  pid_t process = 0;
  RankPlace place;
  text >> process >> place.rank >> place.size >> place.local_rank >> place.local_size >>
      place.cross_rank >> place.cross_size >> place.processes;
  return text && process != getpid() ? std::optional(place) : std::nullopt;
}

}  // namespace roundel::detail
