#include "os/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kLongestLine = 64 * kKiB;
constexpr Time kTimeToConnect = 3s;
constexpr int kStream = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

/// Null if the name does not resolve. An empty one stands for all of this host's addresses.
Addresses resolve(const std::string& host, int port) {
  addrinfo wanted{};
  wanted.ai_flags = AI_PASSIVE;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const char* const name = host.empty() ? nullptr : host.c_str();
  const bool is_known = getaddrinfo(name, std::to_string(port).c_str(), &wanted, &found) == 0;
  return {is_known ? found : nullptr, freeaddrinfo};
}

void switch_on(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.number(), level, option, &on, sizeof on);
}

Connection without_delay(Descriptor socket) {
  switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
  return Connection(std::move(socket));
}

/// Returns an errno, or 0.
int connect_in_time(const Descriptor& socket, const addrinfo& address) {
  if (connect(socket.number(), address.ai_addr, address.ai_addrlen) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  if (!await({}, kTimeToConnect, socket.number())) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.number(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

Descriptor listen_on(const std::string& host, int port) {
  const Addresses addresses = resolve(host, port);
  if (!addresses) return {};
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Descriptor listener(socket(address->ai_family, kStream, 0));
    if (!listener.is_open()) continue;
    switch_on(listener, SOL_SOCKET, SO_REUSEADDR);
    if (bind(listener.number(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener.number(), SOMAXCONN) == 0) {
      return listener;
    }
    // Do not try the next address: clients might still reach the program that holds this one.
    if (errno == EADDRINUSE) break;
  }
  fail_with_errno(fmt::format("cannot listen on {}:{}", host, port));
}

int port_of(const Descriptor& socket) {
  // The port has the same place in both families of addresses.
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  getsockname(socket.number(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_with_errno("cannot make a socket pair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Connection Connection::to(const std::string& host, int port) {
  const Addresses addresses = resolve(host, port);
  if (!addresses) fail(ErrorCode::System, "the name '{}' does not resolve", host);
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Descriptor client(socket(address->ai_family, kStream, 0));
    error = client.is_open() ? connect_in_time(client, *address) : errno;
    if (error == 0) return without_delay(std::move(client));
  }
  errno = error;
  fail_with_errno(fmt::format("cannot connect to {}:{}", host, port));
}

Connection Connection::accept_from(const Descriptor& listener) {
  Descriptor client(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client.is_open() && (errno == EMFILE || errno == ENFILE)) {
    fail_with_errno("cannot accept a connection, so raise the limit with `ulimit -n`");
  }
  return without_delay(std::move(client));
}

void Connection::send(std::string_view bytes) {
  while (is_open() && !bytes.empty()) {
    const ssize_t count = ::send(descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      await({}, 1s, descriptor());
    } else if (errno != EINTR) {
      return;
    }
  }
}

std::optional<std::string> Connection::next_line() {
  if (unread_.find('\n') == std::string::npos) unread_ += socket_.read_some();
  const std::size_t end = unread_.find('\n');
  if (end == std::string::npos) {
    if (unread_.size() > kLongestLine) close();
    return std::nullopt;
  }
  std::string line = unread_.substr(0, end);
  unread_.erase(0, end + 1);
  return line;
}

std::string Connection::receive(std::size_t count, Time timeout) {
  for (const Time end = steady_time() + timeout; unread_.size() < count;) {
    if (!is_open()) fail(ErrorCode::System, "the other end has closed the connection");
    if (steady_time() > end) fail(ErrorCode::System, "no answer in {}", format_time(timeout));
    await({descriptor()}, end - steady_time());
    unread_ += socket_.read_some();
  }
  std::string bytes = unread_.substr(0, count);
  unread_.erase(0, count);
  return bytes;
}

}  // namespace roundel::detail
