#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "os/descriptor.hpp"

namespace roundel::detail {

/// A TCP socket that listens on that address alone, or on all if it is empty. For port 0 the system
/// chooses one. Returns a closed one if the name does not resolve, and throws an Error if the
/// address cannot be had.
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
  /// Takes a waiting connection. Returns a closed one if it has gone meanwhile.
  static Connection accept_from(const Descriptor& listener);

  [[nodiscard]] int descriptor() const { return socket_.number(); }
  [[nodiscard]] bool is_open() const { return socket_.is_open(); }
  void close() { socket_.close(); }

  /// A failure shows as the end of the stream, when it is next read.
  void send(std::string_view bytes);

  /// Returns a whole line without its end, if one has arrived. A line of over 64 KiB closes the
  /// connection.
  std::optional<std::string> next_line();
  /// Waits for so many bytes. Throws an Error if they do not come in time.
  std::string receive(std::size_t count, Time timeout);

 private:
  Descriptor socket_;
  std::string unread_;
};

}  // namespace roundel::detail
