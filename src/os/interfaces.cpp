#include "os/interfaces.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <memory>

#include "os/descriptor.hpp"
#include "util/fail.hpp"
#include "util/number.hpp"

namespace roundel::detail {
namespace {

/// An address as a string of '0' and '1', so that matching a CIDR block is a prefix test. Empty for
/// an invalid address.
std::string bits_of(const std::string& address) {
  std::array<unsigned char, sizeof(in6_addr)> bytes{};
  const bool is_ipv4 = inet_pton(AF_INET, address.c_str(), bytes.data()) == 1;
  if (!is_ipv4 && inet_pton(AF_INET6, address.c_str(), bytes.data()) != 1) return {};
  std::string bits;
  for (std::size_t index = 0; index < (is_ipv4 ? sizeof(in_addr) : bytes.size()); ++index) {
    bits += fmt::format("{:08b}", bytes[index]);
  }
  return bits;
}

struct Block {
  std::string bits;
  std::size_t fixed;

  [[nodiscard]] bool holds(const std::string& other) const {
    return other.size() == bits.size() && other.compare(0, fixed, bits, 0, fixed) == 0;
  }
};

std::optional<Block> parse_block(const std::string& text) {
  const std::size_t slash = text.find('/');
  Block block{bits_of(text.substr(0, slash)), 0};
  if (block.bits.empty()) return std::nullopt;
  block.fixed = block.bits.size();
  if (slash == std::string::npos) return block;
  block.fixed = parse_number<std::size_t>(text.substr(slash + 1)).value_or(SIZE_MAX);
  if (block.fixed > block.bits.size()) return std::nullopt;
  return block;
}

std::string text_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string with_zone = text.data();
  return with_zone.substr(0, with_zone.find('%'));
}

}  // namespace

bool Interface::is_among(const std::vector<std::string>& choices) const {
  return std::any_of(choices.begin(), choices.end(), [&](const std::string& choice) {
    const std::optional<Block> block = parse_block(choice);
    return block ? block->holds(bits_of(address)) : choice == name;
  });
}

std::vector<Interface> own_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_with_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    interfaces.push_back({entry->ifa_name, text_of(entry->ifa_addr)});
  }
  return interfaces;
}

void check_interface_choice(const std::string& choice) {
  const bool is_name = !choice.empty() && choice.size() < IFNAMSIZ &&
                       choice.find_first_of("/ \t\n") == std::string::npos;
  if (is_name || parse_block(choice)) return;
  refuse("'{}' is not an interface's name, such as eth0, or a block, such as 10.1.0.0/16", choice);
}

std::optional<Route> route_to(const std::string& host, int family) {
  addrinfo wanted{};
  wanted.ai_family = family;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), "22", &wanted, &found) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const Descriptor probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* const source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (!probe.is_open() || connect(probe.number(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(probe.number(), source, &size) != 0) {
    return std::nullopt;
  }
  const std::string address = text_of(source);
  return Route{address, address.starts_with("127.") || address == text_of(found->ai_addr)};
}

}  // namespace roundel::detail
