#include "launcher/process/rendezvous.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include <algorithm>
#include <sstream>

#include "launcher/process/ssh.hpp"

namespace roundel::launcher {
namespace {

std::string own_name() {
  utsname names{};
  uname(&names);
  return static_cast<const char*>(names.nodename);
}

std::string without_domain(const std::string& name) { return name.substr(0, name.find('.')); }

/// Reserves a port by binding to it. The socket never listens, so nothing can connect.
Descriptor reserve_port(std::string& port) {
  Descriptor reserved(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  // Set SO_REUSEADDR only after bind(), or the system might pick a port that another such socket
  // has reserved.
  const int on = 1;
  if (!reserved.is_open() || bind(reserved.number(), generic, size) != 0 ||
      getsockname(reserved.number(), generic, &size) != 0 ||
      setsockopt(reserved.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    fail_with_errno("cannot find a free port, so set MASTER_PORT");
  }
  port = std::to_string(ntohs(address.sin_port));
  return reserved;
}

}  // namespace

bool is_this_machine(const std::string& host) {
  if (strcasecmp(without_domain(host).c_str(), without_domain(own_name()).c_str()) == 0)
    return true;
  const std::optional<detail::Route> route = route_for_ssh(host);
  return route && route->stays_here;
}

std::string own_address_among(const Words& interfaces) {
  for (const detail::Interface& interface : detail::own_interfaces()) {
    if (interface.is_ipv4() && interface.is_among(interfaces)) return interface.address;
  }
  return {};
}

std::string own_address_after_ssh(const JobSpec& spec) {
  if (std::string chosen = own_address_among(spec.interfaces); !chosen.empty()) return chosen;
  // The client's address and port come first, and then the address that it has reached.
  std::string skipped;
  std::string reached;
  std::istringstream(variable("SSH_CONNECTION")) >> skipped >> skipped >> reached;
  if (!reached.empty() && reached.find(':') == std::string::npos && !reached.starts_with("127."))
    return reached;
  const auto route = spec.hosts.size() > 1 ? route_for_ssh(spec.hosts[1].name) : std::nullopt;
  return route && !route->stays_here ? route->source : "";
}

Descriptor choose_rendezvous(JobSpec& spec, const std::string& address) {
  if (spec.master_address.empty()) {
    if (spec.hosts.size() == 1) {
      spec.master_address = "127.0.0.1";
    } else {
      spec.master_address = address.empty() ? own_name() : address;
    }
  }
  return spec.master_port.empty() ? reserve_port(spec.master_port) : Descriptor();
}

std::string encode_rendezvous(const JobSpec& spec) {
  return fmt::format("{}\n{}\n", spec.master_address, spec.master_port);
}

void share_rendezvous(const JobSpec& spec, std::string_view encoded) {
  if (!write_all(Descriptor::open(spec.rendezvous_file, O_WRONLY).number(), encoded))
    fail_with_errno("cannot pass MASTER_ADDR and MASTER_PORT on");
}

bool learn_rendezvous(JobSpec& spec) {
  if (spec.has_rendezvous()) return true;
  const std::string encoded = read_file(spec.rendezvous_file);
  if (std::ranges::count(encoded, '\n') < 2) return false;
  std::istringstream lines(encoded);
  std::getline(lines, spec.master_address);
  std::getline(lines, spec.master_port);
  return true;
}

}  // namespace roundel::launcher
