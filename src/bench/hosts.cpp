#include "bench/hosts.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <system_error>

#include "transport/mpi/library/mpi.hpp"
#include "util/layout.hpp"

namespace roundel::bench {

using detail::Mpi;
using detail::mpi;

namespace {

struct RankLocation {
  int leader = 0;
  std::array<char, HOST_NAME_MAX + 1> name{};
};

RankLocation own_location() {
  RankLocation location;
  if (gethostname(location.name.data(), location.name.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "gethostname");
  }
  const Mpi::Comm host = mpi().comm_split_by_host(mpi().world());
  location.leader = mpi().rank(mpi().world());
  mpi().bcast(&location.leader, 1, DType::Int32, 0, host);
  mpi().comm_free(host);
  return location;
}

}  // namespace

std::vector<HostRanks> find_hosts() {
  const int size = mpi().size(mpi().world());
  const RankLocation own = own_location();
  std::vector<RankLocation> locations(size);
  mpi().allgather(&own, locations.data(), sizeof(RankLocation), DType::UInt8, mpi().world());

  std::vector<int> leaders;
  leaders.reserve(size);
  for (const RankLocation& location : locations) leaders.push_back(location.leader);
  const detail::Layout layout(leaders);
  std::vector<HostRanks> hosts;
  hosts.reserve(layout.host_count());
  for (int host = 0; host < layout.host_count(); ++host) {
    const std::vector<int>& ranks = layout.ranks_on(host);
    hosts.push_back({locations[ranks.front()].name.data(), ranks});
  }
  return hosts;
}

}  // namespace roundel::bench
