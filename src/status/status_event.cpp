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

/// No text holds its first byte, so text is never held back as the start of a notice.
constexpr std::string_view kMark{"\0roundel", 8};

struct Header {
  std::int32_t news;
  std::int32_t rank;
  std::int32_t value;
  std::uint32_t length;
};

constexpr std::size_t kOverhead = kMark.size() + sizeof(Header);
static_assert(kOverhead + Notice::kMaxText <= PIPE_BUF);

const ProcessMark loaded_by;  // NOLINT(bugprone-throwing-static-initialization)

}  // namespace

std::string Notice::encode() const {
  const auto length = static_cast<std::uint32_t>(std::min(text.size(), kMaxText));
  const Header header{static_cast<std::int32_t>(news), rank, value, length};
  std::string bytes(kMark);
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header);
  return bytes.append(text, 0, length);
}

std::optional<Notice> NoticeReader::next(std::string& other_text) {
  for (;;) {
    const std::size_t start = std::min(unread_.find(kMark.front()), unread_.size());
    other_text.append(unread_, 0, start);
    unread_.erase(0, start);
    if (unread_.size() < kOverhead) return std::nullopt;

    Header header{};
    std::memcpy(&header, unread_.data() + kMark.size(), sizeof header);
    if (!unread_.starts_with(kMark) || header.length > Notice::kMaxText) {
      unread_.erase(0, 1);
      continue;
    }
    if (unread_.size() < kOverhead + header.length) return std::nullopt;
    Notice notice{static_cast<News>(header.news), header.rank, header.value,
                  unread_.substr(kOverhead, header.length)};
    unread_.erase(0, kOverhead + header.length);
    return notice;
  }
}

bool tell_supervisor(News news, int value, std::string_view text) {
  const char* const address = std::getenv(kSupervisorVariable);
  if (address == nullptr || loaded_by.forked()) return false;
  // The program may have closed the pipe, and opened a file under its number.
  const auto descriptor = static_cast<int>(std::strtol(address, nullptr, 10));
  struct stat pipe{};
  if (fstat(descriptor, &pipe) != 0 || !S_ISFIFO(pipe.st_mode) ||
      fmt::format("{}:{}", descriptor, pipe.st_ino) != address) {
    return false;
  }
  const std::string bytes = Notice{news, 0, value, std::string(text)}.encode();
  return TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size())) > 0;
}

}  // namespace roundel::detail
