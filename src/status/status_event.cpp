#include "status/status_event.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>

#include <fmt/format.h>

#include "util/process.hpp"

namespace roundel::detail {
namespace {

/// Starts each event. Ordinary text has no NUL byte, so it is never held back as the possible start
/// of one.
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

bool report_status(EventType type, int value, std::string_view text) {
  const char* const address = std::getenv(kStatusPipeVariable);
  if (address == nullptr || loaded_by.forked()) return false;
  // The program may have closed the pipe, and opened a file under its number.
  const auto descriptor = static_cast<int>(std::strtol(address, nullptr, 10));
  struct stat pipe{};
  if (fstat(descriptor, &pipe) != 0 || !S_ISFIFO(pipe.st_mode) ||
      fmt::format("{}:{}", descriptor, pipe.st_ino) != address) {
    return false;
  }
  const std::string bytes = StatusEvent{type, 0, value, std::string(text)}.encode();
  return TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size())) > 0;
}

}  // namespace roundel::detail
