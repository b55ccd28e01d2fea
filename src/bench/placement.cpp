#include "bench/placement.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <system_error>

#include <mpi.h>

#include "util/layout.hpp"

namespace roundel::bench {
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
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(MPI_COMM_WORLD, &location.leader);
  MPI_Bcast(&location.leader, 1, MPI_INT, 0, host);
  MPI_Comm_free(&host);
  return location;
}

}  // namespace

std::vector<Host> find_hosts() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const RankLocation own = own_location();
  std::vector<RankLocation> locations(size);
  MPI_Allgather(&own, sizeof(RankLocation), MPI_BYTE, locations.data(), sizeof(RankLocation),
                MPI_BYTE, MPI_COMM_WORLD);

  std::vector<int> leaders;
  leaders.reserve(size);
  for (const RankLocation& location : locations) leaders.push_back(location.leader);
  const detail::Layout layout(leaders);
  std::vector<Host> hosts;
  hosts.reserve(layout.host_count());
  for (int host = 0; host < layout.host_count(); ++host) {
    const std::vector<int>& ranks = layout.ranks_on(host);
    hosts.push_back({locations[ranks.front()].name.data(), ranks});
  }
  return hosts;
}

}  // namespace roundel::bench
