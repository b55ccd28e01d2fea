#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "os/descriptor.hpp"

namespace roundel::detail {

/// Returns a TCP socket that listens on `host`, or on all addresses if that is empty. For port 0
/// the system chooses one. Returns a closed descriptor if the name does not resolve, and throws an
/// Error if it cannot bind.
Descriptor listen_on(const std::string& host, int port);

int port_of(const Descriptor& socket);

std::pair<Descriptor, Descriptor> socket_pair();

/// A stream of bytes or lines over a socket. It closes when the other end does.
class Connection {
 public:
  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  /// Makes one attempt at each of the host's addresses. Throws an Error if all fail.
  static Connection to(const std::string& host, int port);
  /// Accepts a pending connection. Returns a closed one if the client has already gone.
  static Connection accept_from(const Descriptor& listener);

  [[nodiscard]] int descriptor() const { return socket_.number(); }
  [[nodiscard]] bool is_open() const { return socket_.is_open(); }
  void close() { socket_.close(); }

  /// A failure shows as the end of the stream, when it is next read.
  void send(std::string_view bytes);

  /// Returns a whole line without its end, if one has arrived. A line of over 64 KiB closes the
  /// connection.
  std::optional<std::string> next_line();
  /// Waits for `count` bytes. Throws an Error if they do not arrive in time.
  std::string receive(std::size_t count, Time timeout);

 private:
  Descriptor socket_;
  std::string unread_;
};

}  // namespace roundel::detail
