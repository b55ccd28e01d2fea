#include "engine/monitor/trace_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include <boost/locale/utf.hpp>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

constexpr std::string_view kEnding = "\n]\n";

}  // namespace

std::string json_string(std::string_view text) {
  namespace utf = boost::locale::utf;
  std::string json = "\"";
  for (const auto* next = text.begin(); next != text.end();) {
    const auto* const first = next;
    const utf::code_point point = utf::utf_traits<char>::decode(next, text.end());
    if (!utf::is_valid_codepoint(point)) {
      json += "\\ufffd";
      next = first + 1;
    } else if (point < ' ' || point == '"' || point == '\\') {
      json += fmt::format("\\u{:04x}", point);
    } else {
      json.append(first, next);
    }
  }
  return json + '"';
}

TraceFile::TraceFile(std::string path) : path_(std::move(path)) {
  if (path_.find('\0') != std::string::npos) refuse("the timeline's path contains a NUL character");
  // O_NONBLOCK, since opening a named pipe would wait for a reader.
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666);
  if (descriptor_ < 0) fail_with(errno);
}

TraceFile::~TraceFile() { close(descriptor_); }

std::string& TraceFile::next_element() {
  return unwritten_ += length_ + unwritten_.size() == 0 ? "[\n" : ",\n";
}

void TraceFile::flush() {
  if (unwritten_.empty()) return;
  const std::string text = std::exchange(unwritten_, {}).append(kEnding);
  if (write_at(length_, text)) {
    length_ += text.size() - kEnding.size();
    return;
  }
  // If the disk is full, keep the earlier contents valid.
  const int number = errno;
  if (ftruncate(descriptor_, static_cast<off_t>(length_ + kEnding.size())) == 0)
    write_at(length_, kEnding);
  fail_with(number);
}

bool TraceFile::write_at(std::size_t offset, std::string_view text) const {
  while (!text.empty()) {
    const ssize_t count = pwrite(descriptor_, text.data(), text.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return false;
    text.remove_prefix(count);
    offset += count;
  }
  return true;
}

void TraceFile::fail_with(int number) const {
  refuse("cannot write the timeline to '{}': {}", path_, std::generic_category().message(number));
}

}  // namespace roundel::detail
