#include "launcher/shim/variables.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "os/cgroup.hpp"
#include "os/dev_shm.hpp"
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

/// Divides the cores among the host's ranks. By default, each rank's framework would start a thread
/// for every core.
void share_cores(int local_size) {
  if (!variable("OMP_NUM_THREADS").empty()) return;
  // Ask the parent, which can still use all cores even if mpiexec has pinned this rank.
  const double allowed = cores_of(getppid());
  const double cores = std::min(allowed, detail::cpu_quota().value_or(allowed));
  if (local_size == 1 && cores == allowed) return;
  const std::string share =
      std::to_string(std::clamp(static_cast<int>(cores) / local_size, 1, cores_of(0)));
  setenv("OMP_NUM_THREADS", share.c_str(), 1);
  setenv("TF_NUM_INTRAOP_THREADS", share.c_str(), 0);
}

void set_torchrun_variables(const JobSpec& spec, int rank, int host, int local_rank) {
  const std::map<std::string, int> numbers{
      {"RANK", rank},
      {"WORLD_SIZE", spec.size()},
      {"LOCAL_RANK", local_rank},
      {"LOCAL_WORLD_SIZE", spec.hosts[host].slots},
      {"GROUP_RANK", host},
      {"GROUP_WORLD_SIZE", static_cast<int>(spec.hosts.size())},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", spec.size()},
      {"TORCHELASTIC_RESTART_COUNT", spec.resets},
      {"TORCHELASTIC_MAX_RESTARTS", spec.reset_limit},
  };
  for (const auto& [name, number] : numbers)
    setenv(name.c_str(), std::to_string(number).c_str(), 1);
  setenv("ROLE_NAME", "default", 1);
  setenv("MASTER_ADDR", spec.master_address.c_str(), 1);
  setenv("MASTER_PORT", spec.master_port.c_str(), 1);
  setenv("TORCHELASTIC_RUN_ID", spec.run_id.c_str(), 1);
  // With this, rank 0 hosts PyTorch's TCPStore instead of expecting torchrun's agent to.
  setenv("TORCHELASTIC_USE_AGENT_STORE", "False", 1);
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
  const auto has_such_a_rank = [&](const HostInfo& other) { return other.slots > local_rank; };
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

  set_torchrun_variables(spec, rank, host, local_rank);
  share_cores(hosts[host].slots);
  detail::fit_mpi_into_dev_shm(hosts[host].slots);
  detail::set_network_variables(spec.hosts.size() > 1, spec.interfaces);
}

}  // namespace roundel::launcher
