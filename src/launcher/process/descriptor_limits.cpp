#include "launcher/process/descriptor_limits.hpp"

#include <algorithm>

namespace roundel::launcher {

void allow_descriptors_for_mpiexec(const std::vector<HostInfo>& hosts) {
  // mpiexec has pipes and a socket for each host, and a proxy has them for each of its ranks.
  constexpr std::size_t kForEachChild = 4;
  constexpr std::size_t kOwn = 64;
  std::size_t children = hosts.size();
  for (const HostInfo& host : hosts) children = std::max<std::size_t>(children, host.slots);
  detail::allow_descriptors(kOwn + kForEachChild * children, "starting the job");
}

}  // namespace roundel::launcher
