#include "transport/mpi/library/network_variables.hpp"

#include <cstdlib>
#include <filesystem>
#include <set>

#include <fmt/ranges.h>

#include "os/environment.hpp"
#include "os/interfaces.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// Returns the RDMA ports as UCX names them. Giving UCX only IP interfaces would switch them off.
std::vector<std::string> rdma_ports() {
  std::vector<std::string> ports;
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
  std::vector<std::string> devices = rdma_ports();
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

void use_chosen_interfaces(const std::vector<std::string>& choices) {
  std::set<std::string> names;
  std::vector<std::string> all;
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

/// Container bridges have the same address on every host, and MPI would try to use them.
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

void set_network_variables(bool spans_hosts, const std::vector<std::string>& interfaces) {
  if (spans_hosts) tune_ucx_for_tcp();
  if (!interfaces.empty()) {
    use_chosen_interfaces(interfaces);
  } else if (spans_hosts) {
    avoid_container_bridges();
  }
}

}  // namespace roundel::detail
