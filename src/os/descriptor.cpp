#include "os/descriptor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <vector>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

constexpr Time kPeriod = 50ms;

/// Large enough for all that a pipe holds.
using Buffer = std::array<char, 64 * kKiB>;

}  // namespace

void fail_with_errno(std::string_view what) {
  fail(ErrorCode::System, "{}: {}", what, std::generic_category().message(errno));
}

Descriptor Descriptor::open(const std::string& path, int flags) {
  Descriptor file(::open(path.c_str(), flags | O_CLOEXEC, 0666));
  if (!file.is_open()) fail_with_errno(fmt::format("cannot open '{}'", path));
  return file;
}

Descriptor Descriptor::in_memory(std::string_view contents) {
  Descriptor file(memfd_create("roundelrun", MFD_CLOEXEC));
  if (!file.is_open() || !write_all(file.number(), contents)) {
    fail_with_errno("cannot make a file in memory");
  }
  return file;
}

std::string Descriptor::path() const { return fmt::format("/proc/{}/fd/{}", getpid(), number_); }

void Descriptor::close() {
  if (is_open()) ::close(std::exchange(number_, -1));
}

std::string Descriptor::read_some() {
  if (!is_readable(number_)) return {};
  Buffer buffer;
  const ssize_t count = read(number_, buffer.data(), buffer.size());
  if (count > 0) return {buffer.data(), static_cast<std::size_t>(count)};
  if (count == 0 || (errno != EAGAIN && errno != EINTR)) close();
  return {};
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_with_errno("cannot make a pipe");
  reader = Descriptor(ends[0]);
  writer = Descriptor(ends[1]);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      await({}, 1s, descriptor);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

std::string read_file(const std::string& path, std::size_t limit) {
  const Descriptor file = Descriptor::open(path, O_RDONLY);
  std::string contents;
  for (Buffer buffer; contents.size() < limit;) {
    const ssize_t count =
        read(file.number(), buffer.data(), std::min(buffer.size(), limit - contents.size()));
    if (count < 0) fail_with_errno(fmt::format("cannot read '{}'", path));
    if (count == 0) break;
    contents.append(buffer.data(), count);
  }
  return contents;
}

void allow_descriptors(std::size_t count, std::string_view purpose) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur >= count) return;
  if (limit.rlim_max < count) {
    fail(ErrorCode::System,
         "{} needs {} open files, and the limit is {}: raise it with `ulimit -n`, or Docker's "
         "--ulimit nofile",
         purpose, count, limit.rlim_max);
  }
  limit.rlim_cur = count;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool is_readable(int descriptor) {
  pollfd ready{descriptor, POLLIN, 0};
  return poll(&ready, 1, 0) > 0;
}

bool await(std::initializer_list<int> readable, Time timeout, int writable) {
  std::vector<pollfd> all{{writable, POLLOUT, 0}};
  for (const int descriptor : readable) all.push_back({descriptor, POLLIN, 0});
  const auto milliseconds =
      std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Time>(timeout, 0ns, 24h));
  poll(all.data(), all.size(), static_cast<int>(milliseconds.count()));
  return all.front().revents != 0;
}

void ActiveClock::await(std::initializer_list<int> readable) {
  detail::await(readable, kPeriod);
  advance();
}

void ActiveClock::advance() {
  const Time time = steady_time();
  now_ += std::min(time - std::exchange(last_time_, time), 4 * kPeriod);
}

}  // namespace roundel::detail
