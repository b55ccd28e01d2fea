#include "launcher/shim/variables.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "transport/mpi/library/network_variables.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using detail::fail;

int number_from_launcher(const char* in_mpich, const char* in_open_mpi) {
  for (const char* name : {in_mpich, in_open_mpi}) {
    if (const std::string value = variable(name); !value.empty()) return std::stoi(value);
  }
  fail(ErrorCode::System, "mpiexec has set neither {} nor {}", in_mpich, in_open_mpi);
}

int cores_of(pid_t process) {
  cpu_set_t allowed;
  if (sched_getaffinity(process, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

/// Left alone, each rank's framework would start a thread for every core of the machine.
void share_cores(int local_size) {
  if (local_size == 1 || !variable("OMP_NUM_THREADS").empty()) return;
  // If mpiexec has bound this rank, its parent still has the whole host.
  long cores = cores_of(getppid());
  long quota = 0;
  long period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, quota / period);
  }
  const std::string share = std::to_string(std::clamp<long>(cores / local_size, 1, cores_of(0)));
  setenv("OMP_NUM_THREADS", share.c_str(), 1);
  setenv("TF_NUM_INTRAOP_THREADS", share.c_str(), 0);
}

}  // namespace

int launched_rank() { return number_from_launcher("PMI_RANK", "OMPI_COMM_WORLD_RANK"); }

void set_rank_variables(const JobSpec& spec, int rank) {
  const std::vector<int> host_of = spec.host_of_ranks();
  const int host = host_of.at(rank);
  const auto local_rank =
      static_cast<int>(std::count(host_of.begin(), host_of.begin() + rank, host));
  if (local_rank != number_from_launcher("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK")) {
    fail(ErrorCode::System,
         "mpiexec has not placed the ranks as the hosts' slots say: name each host in one way "
         "only, and leave placement out of --mpi-args");
  }
  const auto has_such_a_rank = [&](const Host& other) { return other.slots > local_rank; };
  const auto hosts = spec.hosts.begin();
  publish("RANK", std::to_string(rank));
  publish("SIZE", std::to_string(host_of.size()));
  publish("LOCAL_RANK", std::to_string(local_rank));
  publish("LOCAL_SIZE", std::to_string(hosts[host].slots));
  publish("CROSS_RANK", std::to_string(std::count_if(hosts, hosts + host, has_such_a_rank)));
  publish("CROSS_SIZE", std::to_string(std::count_if(hosts, spec.hosts.end(), has_such_a_rank)));
  publish("HOSTNAME", hosts[host].name);
  if (!spec.memories.empty()) {
    const std::string lines = fmt::format("{}\n{:d}\n{}\n{}\n{}", spec.world, spec.hands_over,
                                          spec.commits, spec.memories.at(host), spec.state_dir);
    setenv(JobSpec::kElasticVariable, lines.c_str(), 1);
    publish("ELASTIC", "1");
  }

  share_cores(hosts[host].slots);
  detail::set_network_variables(spec.hosts.size() > 1, spec.interfaces);
}

}  // namespace roundel::launcher
