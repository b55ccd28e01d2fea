#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace roundel::detail {

/// Returns a JSON string with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

/// A file that holds a whole JSON array after each flush(), so that a crash leaves it readable.
class TraceFile {
 public:
  /// Throws an Error that gives the system's reason, as flush() does.
  explicit TraceFile(std::string path);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  /// Returns the text to append one element to.
  std::string& next_element();
  void flush();

 private:
  bool write_at(std::size_t offset, std::string_view text) const;  // NOLINT(*-nodiscard)
  [[noreturn]] void fail_with(int number) const;

  std::string path_;
  int descriptor_ = -1;
  /// The file's length without the closing bracket.
  std::size_t length_ = 0;
  std::string unwritten_;
};

}  // namespace roundel::detail
