#include "os/dev_shm.hpp"

#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <string>

#include "os/environment.hpp"
#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// What UCX's "posix" transport takes for each rank, measured and rounded up.
constexpr std::size_t kUcxBytes = 4300 * kKiB;
/// MPICH's own queue for each rank has cells of 16 KiB and a header.
constexpr std::size_t kCellBytes = 17 * kKiB;
constexpr const char* kCellsVariable = "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS";
constexpr int kUsualCells = 64;
constexpr const char* kFewCells = "16";

/// UCX then takes System V memory, which is as fast and does not count against /dev/shm.
void leave_out_ucx_posix() {
  const std::string given = variable("UCX_TLS");
  std::string list;
  if (given.empty() || given == "all") {
    list = "^posix";
  } else if (given.starts_with('^')) {
    list = given.find("posix") == std::string::npos ? given + ",posix" : given;
  } else {
    std::istringstream names(given);
    for (std::string name; std::getline(names, name, ',');) {
      const bool has_posix = name == "sm" || name == "shm" || name == "mm" || name == "posix";
      list += (list.empty() ? "" : ",") + (has_posix ? "sysv" : name);
    }
  }
  setenv("UCX_TLS", list.c_str(), 1);
}

}  // namespace

void fit_mpi_into_dev_shm(int local_ranks) {
  struct statvfs status{};
  // A tmpfs without a limit has no blocks.
  if (statvfs("/dev/shm", &status) != 0 || status.f_blocks == 0) return;
  const std::size_t size = status.f_blocks * status.f_frsize;
  const std::size_t free = status.f_bavail * status.f_frsize;
  const auto ranks = static_cast<std::size_t>(local_ranks);

  // Give MPI at most half of /dev/shm, since data loaders and elastic commits need room too.
  const std::size_t usual = ranks * (kUcxBytes + kUsualCells * kCellBytes);
  if (usual > free / 2) leave_out_ucx_posix();
  // Use the total size: a host's ranks must agree on this setting, and free space may vary.
  if (usual > size / 2) setenv(kCellsVariable, kFewCells, 0);

  const int cells = std::max(number_in(kCellsVariable).value_or(kUsualCells), 0);
  const std::size_t needed = ranks * cells * kCellBytes;
  if (ranks == 1 || needed <= free) return;
  fail(ErrorCode::OutOfMemory,
       "MPI needs {} KiB of /dev/shm for {} ranks, and {} of its {} KiB are free: free some, or "
       "enlarge it, with Docker's --shm-size or in Kubernetes an emptyDir of medium Memory",
       needed / kKiB, ranks, free / kKiB, size / kKiB);
}

}  // namespace roundel::detail
