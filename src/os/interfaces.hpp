#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <vector>

namespace roundel::detail {

/// One address of a network interface that is up.
struct Interface {
  std::string name;
  std::string address;

  [[nodiscard]] bool is_ipv4() const { return address.find(':') == std::string::npos; }
  /// Whether any of `choices` matches. Each is an interface name, an address or a CIDR block.
  [[nodiscard]] bool is_among(const std::vector<std::string>& choices) const;
};

std::vector<Interface> own_interfaces();

/// Throws an Error if it can match no interface.
void check_interface_choice(const std::string& choice);

struct Route {
  /// This host's address, as the destination would see it.
  std::string source;
  bool stays_here;
};

/// Asks the routing table, and sends nothing. Returns nothing if the name has no address of that
/// family.
std::optional<Route> route_to(const std::string& host, int family = AF_INET);

}  // namespace roundel::detail
