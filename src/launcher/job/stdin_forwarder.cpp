#include "launcher/job/stdin_forwarder.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>

namespace roundel::launcher {
namespace {

/// The most input that may be unacknowledged: a quarter of what a pipe holds.
constexpr std::size_t kWindow = 16384;

}  // namespace

StdinForwarder::StdinForwarder() : is_relayed_(isatty(STDIN_FILENO) == 0) {}

int StdinForwarder::descriptor() const {
  return is_relayed_ && pipe_.writer.is_open() && under_way_ == 0 ? STDIN_FILENO : -1;
}

void StdinForwarder::relay() {
  if (descriptor() < 0 || !is_readable(STDIN_FILENO)) return;
  std::array<char, kWindow> bytes;
  const ssize_t count = read(STDIN_FILENO, bytes.data(), bytes.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  under_way_ = std::max<ssize_t>(count, 0);
  if (count <= 0 || !write_all(pipe_.writer.number(), {bytes.data(), under_way_})) close_writer();
}

}  // namespace roundel::launcher
