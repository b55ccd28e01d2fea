#include "transport/bootstrap/store_client.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <sstream>
#include <thread>

#include "os/environment.hpp"
#include "os/interfaces.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kRemedy =
    "Check that it was started, and that it reaches rank 0. ROUNDEL_START_TIMEOUT sets that time";

struct Address {
  std::string host;
  int port = 0;
  std::string job;
};

std::string as_word(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter <= ' '; }, '_');
  return "_" + text;
}

/// Containers may have one name without sharing their memory, and so may two machines.
std::string machine_id() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  struct stat memory{};
  stat("/dev/shm", &memory);
  return as_word(fmt::format("{}/{}/{}", name.data(), memory.st_dev,
                             read_file("/proc/sys/kernel/random/boot_id")));
}

bool is_loopback(const std::string& host) {
  return host.starts_with("127.") || host == "::1" || host == "localhost";
}

/// This host's address on the way to `host`.
std::string own_address_towards(const std::string& host) {
  std::optional<Route> route = route_to(host);
  if (!route) route = route_to(host, AF_INET6);
  return route ? route->source : "127.0.0.1";
}

/// Debian resolves a host's own name to 127.0.1.1, while other hosts resolve it to its real
/// address.
bool is_loopback_only_here(const std::string& host) {
  return !is_loopback(host) && route_to(host) && is_loopback(own_address_towards(host));
}

class Deadline {
 public:
  explicit Deadline(Time timeout) : timeout_(timeout) {}

  [[nodiscard]] bool has_passed() const { return timeout_ > 0s && waited() > timeout_; }
  void pause() const { std::this_thread::sleep_for(std::clamp<Time>(waited() / 16, 5ms, 500ms)); }

 private:
  [[nodiscard]] Time waited() const { return steady_time() - start_; }

  Time timeout_;
  Time start_ = steady_time();
};

Address serve_at_named_address(const Rendezvous& rendezvous, JoinTimes times) {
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
  std::string hint(kRemedy);
  if (is_loopback_only_here(address.host)) {
    hint += fmt::format(
        ". On rank 0's host '{}' is a loopback address, which other hosts cannot reach: set "
        "MASTER_ADDR to its IP address",
        address.host);
  }
  start_store_server(std::move(listener), {rendezvous.size, address.job, times, hint});
  return address;
}

Address serve_at_any_port(const Rendezvous& rendezvous, const SharedValue& shared,
                          JoinTimes times) {
  const bool on_all =
      number_in("LOCAL_WORLD_SIZE") != rendezvous.size && is_loopback_only_here(rendezvous.host);
  Address address{on_all ? rendezvous.host : own_address_towards(rendezvous.host), 0,
                  random_word()};
  Descriptor listener = listen_on(on_all ? "0.0.0.0" : address.host, 0);
  address.port = port_of(listener);
  start_store_server(std::move(listener),
                     {rendezvous.size, address.job, times, std::string(kRemedy)});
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
std::string greet(Connection& store, const Address& address, const Rendezvous& rendezvous,
                  Time timeout) {
  store = Connection::to(address.host, address.port);
  store.send(fmt::format("{} {} {} {} {}\n", kStoreGreeting, address.job, rendezvous.rank,
                         rendezvous.size, machine_id()));
  for (const Deadline deadline(timeout > 0s ? timeout + 2s : 0s);
       store.is_open() && !deadline.has_passed();) {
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

JoinedStore join_store(const Rendezvous& rendezvous, JoinTimes times) {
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
      answer = greet(store, *address, rendezvous, times.timeout);
    } catch (const Error& error) {
      problem = error.what();
      continue;
    }
    const std::string rest = answer.substr(answer.find(' ') + 1);
    if (answer.starts_with("error ")) fail(ErrorCode::System, "{}", rest);
    return {std::move(store), std::stoi(rest)};
  }
  fail(ErrorCode::System,
       "rank 0 of {} has not come to init() in {}: {}. Check that it was started, and that this "
       "host reaches it. ROUNDEL_START_TIMEOUT sets that time",
       rendezvous.size, format_time(times.timeout), problem);
}

}  // namespace roundel::detail
