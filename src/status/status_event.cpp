#include "status/status_event.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include <fmt/format.h>

#include "os/environment.hpp"
#include "status/parent_rank.hpp"
#include "util/process.hpp"

namespace roundel::detail {
namespace {

/// The bytes that start each event. Ordinary text has no NUL, so the reader never delays it as a
/// possible event.
constexpr std::string_view kMark{"\0roundel", 8};

struct Header {
  std::int32_t type;
  std::int32_t rank;
  std::int32_t value;
  std::uint32_t length;
};

constexpr std::size_t kOverhead = kMark.size() + sizeof(Header);
static_assert(kOverhead + StatusEvent::kMaxText <= PIPE_BUF);

const ForkDetector loaded_by;  // NOLINT(bugprone-throwing-static-initialization)

constexpr const char* kPipeVariable = "ROUNDEL_INTERNAL_STATUS_PIPE";
std::atomic<int> reopened_pipe{-1};

/// Zero if the descriptor is no pipe.
ino_t inode_of_pipe(int descriptor) {
  struct stat file{};
  return fstat(descriptor, &file) == 0 && S_ISFIFO(file.st_mode) ? file.st_ino : 0;
}

struct PipeAddress {
  int descriptor = -1;
  ino_t inode = 0;
  pid_t shim = 0;

  static PipeAddress inherited() {
    PipeAddress address;
    std::istringstream(variable(kPipeVariable)) >> address.descriptor >> address.inode >>
        address.shim;
    return address;
  }

  /// The program may have closed the pipe, and opened a file under its number.
  [[nodiscard]] bool is_at(int number) const {
    return inode != 0 && inode_of_pipe(number) == inode;
  }
};

}  // namespace

std::string StatusEvent::encode() const {
  const auto length = static_cast<std::uint32_t>(std::min(text.size(), kMaxText));
  const Header header{static_cast<std::int32_t>(type), rank, value, length};
  std::string bytes(kMark);
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header);
  return bytes.append(text, 0, length);
}

std::optional<StatusEvent> StatusEventReader::next(std::string& other_text) {
  for (;;) {
    const std::size_t start = std::min(unread_.find(kMark.front()), unread_.size());
    other_text.append(unread_, 0, start);
    unread_.erase(0, start);
    if (unread_.size() < kOverhead) return std::nullopt;

    Header header{};
    std::memcpy(&header, unread_.data() + kMark.size(), sizeof header);
    if (!unread_.starts_with(kMark) || header.length > StatusEvent::kMaxText) {
      unread_.erase(0, 1);
      continue;
    }
    if (unread_.size() < kOverhead + header.length) return std::nullopt;
    StatusEvent event{static_cast<EventType>(header.type), header.rank, header.value,
                      unread_.substr(kOverhead, header.length)};
    unread_.erase(0, kOverhead + header.length);
    return event;
  }
}

void offer_status_pipe(int descriptor) {
  setenv(kPipeVariable,
         fmt::format("{} {} {}", descriptor, inode_of_pipe(descriptor), getpid()).c_str(), 1);
}

void claim_status_pipe() {
  const PipeAddress address = PipeAddress::inherited();
  if (address.inode == 0 || parent_rank()) return;
  if (address.is_at(address.descriptor)) return;
  const std::string path = fmt::format("/proc/{}/fd/{}", address.shim, address.descriptor);
  // Check the inode: if the shim has exited, another process may have reused its pid.
  struct stat file{};
  if (stat(path.c_str(), &file) != 0 || !S_ISFIFO(file.st_mode) || file.st_ino != address.inode)
    return;
  reopened_pipe = open(path.c_str(), O_WRONLY | O_CLOEXEC);
}

bool report_status(EventType type, int value, std::string_view text) {
  const PipeAddress address = PipeAddress::inherited();
  const int descriptor = reopened_pipe >= 0 ? reopened_pipe.load() : address.descriptor;
  if (!address.is_at(descriptor) || loaded_by.forked() || parent_rank()) return false;
  const std::string bytes = StatusEvent{type, 0, value, std::string(text)}.encode();
  return TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size())) > 0;
}

}  // namespace roundel::detail
