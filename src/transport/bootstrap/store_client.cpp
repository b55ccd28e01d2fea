#include "transport/bootstrap/store_client.hpp"

#include <sstream>

#include "os/interfaces.hpp"
#include "os/random_word.hpp"
#include "transport/bootstrap/store_server.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

struct Address {
  std::string host;
  int port = 0;
  std::string job;
};

bool is_loopback(const std::string& host) {
  return host.starts_with("127.") || host == "::1" || host == "localhost";
}

/// The local address from which this host reaches `host`.
std::string own_address_towards(const std::string& host) {
  std::optional<Route> route = route_to(host);
  if (!route) route = route_to(host, AF_INET6);
  return route ? route->source : "127.0.0.1";
}

/// Debian resolves a host's own name to 127.0.1.1, while other hosts resolve it to its real
/// address.
std::string hint_about(const std::string& host) {
  if (is_loopback(host) || !route_to(host) || !is_loopback(own_address_towards(host))) return {};
  return fmt::format(
      ". On rank 0's host '{}' is a loopback address, which other hosts cannot reach: set "
      "MASTER_ADDR to its IP address",
      host);
}

Address serve_at_named_address(const Rendezvous& rendezvous, RendezvousTimeouts times) {
  const Address address{rendezvous.host, rendezvous.port, as_word(rendezvous.job)};
  Descriptor listener;
  try {
    // Under Kubernetes, a name may resolve only a while after its container has started.
    const Deadline deadline(times.timeout);
    while (!(listener = listen_on(address.host, address.port)).is_open()) {
      if (deadline.has_passed())
        fail(ErrorCode::System, "the name '{}' does not resolve", address.host);
      deadline.pause();
    }
  } catch (const Error& error) {
    fail(ErrorCode::System,
         "rank 0 cannot wait for the others: {}. MASTER_ADDR must be an address of rank 0's host, "
         "and MASTER_PORT a free port",
         error.what());
  }
  start_store_server(std::move(listener),
                     {rendezvous.size, address.job, times, hint_about(address.host)});
  return address;
}

Address serve_at_any_port(const Rendezvous& rendezvous, const SharedValue& shared,
                          RendezvousTimeouts times) {
  Address address{own_address_towards(rendezvous.host), 0, random_word()};
  Descriptor listener = listen_on(address.host, 0);
  address.port = port_of(listener);
  start_store_server(std::move(listener),
                     {rendezvous.size, address.job, times, hint_about(rendezvous.host)});
  shared.set(fmt::format("{} {} {}", address.host, address.port, address.job));
  return address;
}

std::optional<Address> find_store(const Rendezvous& rendezvous) {
  if (!rendezvous.shared_address)
    return Address{rendezvous.host, rendezvous.port, as_word(rendezvous.job)};
  Address address;
  std::istringstream words(rendezvous.shared_address->get());
  return words >> address.host >> address.port >> address.job ? std::optional(address)
                                                              : std::nullopt;
}

/// Returns the store's answer, which comes within its own timeout. Throws if none does.
std::string handshake(Connection& store, const Address& address, const Rendezvous& rendezvous,
                      Time timeout) {
  store = Connection::to(address.host, address.port);
  store.send(fmt::format("{} {} {} {} {}\n", kStoreGreeting, address.job, rendezvous.rank,
                         rendezvous.size, machine_id()));
  for (const Deadline deadline(timeout); store.is_open() && !deadline.has_passed();) {
    await({store.descriptor()}, 1s);
    const std::optional<std::string> line = store.next_line();
    if (!line) continue;
    if (line->starts_with("joined ") || line->starts_with("error ")) return *line;
    break;
  }
  fail(ErrorCode::System, "what listens on {}:{} does not answer as this job's rank 0",
       address.host, address.port);
}

}  // namespace

StoreConnection connect_to_store(const Rendezvous& rendezvous, RendezvousTimeouts times) {
  std::optional<Address> own;
  if (rendezvous.rank == 0) {
    own = rendezvous.shared_address
              ? serve_at_any_port(rendezvous, *rendezvous.shared_address, times)
              : serve_at_named_address(rendezvous, times);
  }
  std::string problem = "it has not published its address";
  // A shared address may be one from before a restart, so it is read again for each attempt.
  for (const Deadline deadline(times.timeout); !deadline.has_passed(); deadline.pause()) {
    const std::optional<Address> address = own ? own : find_store(rendezvous);
    if (!address) continue;
    Connection store;
    std::string answer;
    try {
      answer = handshake(store, *address, rendezvous, times.time_to_answer());
    } catch (const Error& error) {
      problem = error.what();
      continue;
    }
    const std::string rest = answer.substr(answer.find(' ') + 1);
    if (answer.starts_with("error ")) fail(ErrorCode::System, "{}", rest);
    return {std::move(store), std::stoi(rest)};
  }
  fail_without_rank_0(rendezvous.size, times.timeout, problem);
}

}  // namespace roundel::detail
