#pragma once

#include <string>
#include <vector>

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// One address of a network interface that is up.
struct Interface {
  std::string name;
  std::string address;

  [[nodiscard]] bool is_ipv4() const { return address.find(':') == std::string::npos; }
  /// A choice is a name, an address or a CIDR block.
  [[nodiscard]] bool is_among(const Words& choices) const;
};

std::vector<Interface> own_interfaces();

/// Throws an Error if it can match no interface.
void check_interface_choice(const std::string& choice);

struct Route {
  /// The address that the host would see this one at.
  std::string source;
  bool stays_here;
};

/// Asks the routing table, and sends nothing. Returns nothing if the name does not resolve to IPv4.
std::optional<Route> route_to(const std::string& host);

}  // namespace roundel::launcher
