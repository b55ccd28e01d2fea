#include "launcher/shim/variables.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include <fmt/ranges.h>

#include "launcher/process/interfaces.hpp"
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

/// Returns the RDMA ports as UCX names them. Giving UCX only IP interfaces would switch them off.
Words rdma_ports() {
  Words ports;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      ports.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  return ports;
}

void restrict_mpi_to(const std::set<std::string>& names, bool overwrite) {
  const std::string list = fmt::to_string(fmt::join(names, ","));
  Words devices = rdma_ports();
  devices.push_back(list);
  setenv("UCX_NET_DEVICES", fmt::to_string(fmt::join(devices, ",")).c_str(), overwrite ? 1 : 0);
  if (overwrite || variable("OMPI_MCA_btl_tcp_if_exclude").empty()) {
    unsetenv("OMPI_MCA_btl_tcp_if_exclude");
    setenv("OMPI_MCA_btl_tcp_if_include", list.c_str(), overwrite ? 1 : 0);
  }
  // These variables take only one interface name.
  for (const char* name : {"FI_TCP_IFACE", "FI_SOCKETS_IFACE"}) {
    if (overwrite) setenv(name, names.begin()->c_str(), 1);
  }
}

void use_chosen_interfaces(const Words& choices) {
  std::set<std::string> names;
  Words all;
  for (const Interface& interface : own_interfaces()) {
    if (interface.is_among(choices)) names.insert(interface.name);
    if (interface.is_ipv4())
      all.push_back(fmt::format("{} ({})", interface.name, interface.address));
  }
  if (names.empty()) {
    fail(ErrorCode::System, "no interface matches --network-interface {}: the host has {}",
         fmt::join(choices, ","), fmt::join(all, ", "));
  }
  restrict_mpi_to(names, true);
  const std::string list = fmt::to_string(fmt::join(names, ","));
  setenv("GLOO_SOCKET_IFNAME", list.c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", ("=" + list).c_str(), 1);  // Without "=", names are prefixes.
}

/// Such bridges have the same address on every host, and MPI would try to use them.
void avoid_container_bridges() {
  std::set<std::string> names;
  bool has_bridge = false;
  for (const auto& [name, address] : own_interfaces()) {
    if (name.starts_with("docker") || name.starts_with("br-") || name.starts_with("virbr")) {
      has_bridge = true;
    } else if (name != "lo" && !address.starts_with("fe80:")) {
      names.insert(name);
    }
  }
  if (has_bridge && !names.empty()) restrict_mpi_to(names, false);
}

/// UCX sends a large message only after a handshake. Over TCP that queues behind the other
/// direction's data, which leaves the link idle. The engine's messages are below this limit.
void tune_ucx_for_tcp() {
  if (rdma_ports().empty()) setenv("UCX_RNDV_THRESH", "4M", 0);
  // All hosts must agree on these. The default costs a system call for every 8 KiB.
  if (!variable("UCX_TCP_TX_SEG_SIZE").empty() || !variable("UCX_TCP_RX_SEG_SIZE").empty()) return;
  for (const char* name : {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"}) setenv(name, "256k", 1);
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
  if (spec.hosts.size() > 1) tune_ucx_for_tcp();
  if (!spec.interfaces.empty()) {
    use_chosen_interfaces(spec.interfaces);
  } else if (spec.hosts.size() > 1) {
    avoid_container_bridges();
  }
}

}  // namespace roundel::launcher
