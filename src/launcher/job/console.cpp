#include "launcher/job/console.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Time kLongestHold = 200ms;
constexpr std::size_t kMostHeld = detail::kMiB;

std::string_view name_of(Stream stream) { return stream == Stream::Stdout ? "stdout" : "stderr"; }

bool is_same_file(int left, int right) {
  struct stat one{};
  struct stat other{};
  return fstat(left, &one) == 0 && fstat(right, &other) == 0 && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
}

}  // namespace

Console::Console(OutputOptions options, int interrupt)
    : options_(std::move(options)), interrupt_(interrupt), merged_(is_same_file(1, 2)) {}

void Console::prepare_files(int ranks) {
  for (; prepared_ < ranks && !options_.directory.empty(); ++prepared_) {
    for (const Stream stream : {Stream::Stdout, Stream::Stderr}) {
      const std::filesystem::path path = path_for({prepared_, stream});
      std::error_code error;
      std::filesystem::create_directories(path.parent_path(), error);
      if (error) {
        detail::refuse("--output-filename: cannot make '{}': {}", path.parent_path().string(),
                       error.message());
      }
      Descriptor::open(path, O_WRONLY | O_CREAT | O_TRUNC);
    }
  }
}

void Console::write(int rank, Stream stream, std::string_view text, Time now) {
  const Source source{rank, stream};
  if (rank != kLauncher && !options_.directory.empty()) save(source, text);
  auto& [held, since] = partial_lines_.try_emplace(source, "", now).first->second;
  const std::size_t last_end = text.find_last_of("\r\n");
  if (last_end != std::string_view::npos || held.size() > kMostHeld) {
    show(source, held.append(text.substr(0, last_end + 1)));
    text.remove_prefix(last_end + 1);
    held.clear();
    since = now;
  }
  if (held.append(text).empty()) partial_lines_.erase(source);
}

void Console::show_unfinished(Time now) {
  std::erase_if(partial_lines_, [&](const auto& entry) {
    const bool due = now - entry.second.since >= kLongestHold;
    if (due) show(entry.first, entry.second.text);
    return due;
  });
}

void Console::say(std::string_view line) {
  show_unfinished(Time::max());
  say_at_once(line);
}

void Console::say_at_once(std::string_view line) {
  Sink& sink = sinks_[merged_ ? 0 : 1];
  put(sink, fmt::format("{}roundelrun: {}\n", sink.source ? "\n" : "", line));
  sink.source.reset();
}

std::string Console::prefix_for(Source source) const {
  const auto [rank, stream] = source;
  if (rank == kLauncher) return {};
  const std::string time = options_.timestamp ? detail::format_now("%a %b %e %T %Y") : "";
  if (options_.prefix) return fmt::format("{}[{}]<{}>:", time, rank, name_of(stream));
  return time.empty() ? time : time + " ";
}

std::string Console::path_for(Source source) const {
  return fmt::format("{}/rank.{}/{}", options_.directory, source.first, name_of(source.second));
}

// The files are reopened for each write, since a job may have more of them than the limit on open
// files.
void Console::save(Source source, std::string_view text) {
  try {
    const std::string path = path_for(source);
    const Descriptor file = Descriptor::open(path, O_WRONLY | O_CREAT | O_APPEND);
    if (!write_all(file.number(), text)) fail_with_errno(fmt::format("cannot write '{}'", path));
  } catch (const Error& error) {
    if (!std::exchange(warned_of_files_, true)) say(fmt::format("warning: {}", error.what()));
  }
}

void Console::show(Source source, std::string_view text) {
  if (text.empty()) return;
  Sink& sink = sinks_[merged_ || source.second == Stream::Stdout ? 0 : 1];
  const std::string prefix = prefix_for(source);
  std::string bytes;
  // If prefixes are off, pass the output through unchanged.
  if (sink.source && sink.source != source && options_.prefix) {
    bytes += '\n';
    sink.source.reset();
  }
  for (const char letter : text) {
    const bool ends_line = letter == '\n' || letter == '\r';
    if (sink.after_return && sink.source ? !ends_line : !sink.source && letter != '\r')
      bytes += prefix;
    bytes += letter;
    sink.after_return = letter == '\r';
    sink.source = letter == '\n' ? std::nullopt : std::optional(source);
  }
  put(sink, bytes);
}

void Console::put(Sink& sink, std::string_view bytes) {
  constexpr Time kLastChance = 200ms;
  while (!bytes.empty()) {
    if (!await({drops_output_ ? -1 : interrupt_}, sink.stuck ? 0ms : kLastChance,
               sink.descriptor)) {
      sink.stuck = drops_output_;
      if (sink.stuck) return;
      drops_output_ = is_readable(interrupt_);
      continue;
    }
    // A write of this size never blocks once the pipe is writable.
    const std::string_view piece = bytes.substr(0, PIPE_BUF);
    if (!write_all(sink.descriptor, piece)) {
      abandoned_ |= errno == EPIPE;
      if (!abandoned_ && !std::exchange(warned_of_output_, true))
        say_at_once(fmt::format("warning: output is being lost: {}", std::strerror(errno)));
      return;
    }
    bytes.remove_prefix(piece.size());
  }
}

}  // namespace roundel::launcher
