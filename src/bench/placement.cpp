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

struct Seat {
  int leader = 0;
  std::array<char, HOST_NAME_MAX + 1> name{};
};

Seat own_seat() {
  Seat seat;
  if (gethostname(seat.name.data(), seat.name.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "gethostname");
  }
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(MPI_COMM_WORLD, &seat.leader);
  MPI_Bcast(&seat.leader, 1, MPI_INT, 0, host);
  MPI_Comm_free(&host);
  return seat;
}

}  // namespace

std::vector<Host> find_hosts() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const Seat own = own_seat();
  std::vector<Seat> seats(size);
  MPI_Allgather(&own, sizeof(Seat), MPI_BYTE, seats.data(), sizeof(Seat), MPI_BYTE, MPI_COMM_WORLD);

  std::vector<int> leaders;
  leaders.reserve(size);
  for (const Seat& seat : seats) leaders.push_back(seat.leader);
  const detail::Layout layout(leaders);
  std::vector<Host> hosts;
  hosts.reserve(layout.host_count());
  for (int host = 0; host < layout.host_count(); ++host) {
    const std::vector<int>& ranks = layout.ranks_on(host);
    hosts.push_back({seats[ranks.front()].name.data(), ranks});
  }
  return hosts;
}

}  // namespace roundel::bench
