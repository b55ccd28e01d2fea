#include "os/rank_descriptors.hpp"

#include <sys/resource.h>

#include <algorithm>

#include "os/descriptor.hpp"

namespace roundel::detail {

void allow_descriptors_for_rank(int ranks) {
  // One descriptor per peer is for the store, if this rank runs it.
  constexpr rlim_t kForEachPeer = 5;
  constexpr rlim_t kOwn = 256;
  constexpr rlim_t kFewest = 64;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t wanted = kOwn + kForEachPeer * static_cast<rlim_t>(std::max(ranks, 1));
  allow_descriptors(std::clamp(limit.rlim_max, kFewest, wanted), "a rank");
}

}  // namespace roundel::detail
