#pragma once

#include <cstddef>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

#include "util/time.hpp"

namespace roundel::detail {

/// Throws an Error that adds errno's text to `what`.
[[noreturn]] void fail_with_errno(std::string_view what);

/// Owns a file descriptor, which programs that this one starts do not inherit.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() { close(); }

  static Descriptor open(const std::string& path, int flags);
  /// A file without a name, which this user's processes can open at path().
  static Descriptor in_memory(std::string_view contents);

  /// Negative once it is closed.
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] std::string path() const;
  void close();

  /// Returns what has arrived, without waiting. At the end of the stream it closes.
  std::string read_some();

 private:
  int number_ = -1;
};

struct Pipe {
  Pipe();

  Descriptor reader;
  Descriptor writer;
};

/// Returns false, and leaves errno, if not all could be written.
bool write_all(int descriptor, std::string_view bytes);

/// Returns no more than `limit` bytes.
std::string read_file(const std::string& path,
                      std::size_t limit = std::numeric_limits<std::size_t>::max());

/// Raises this process's limit on open descriptors to `count` if it is lower. Throws an Error that
/// says what needs them, `purpose`, if the hard limit forbids that.
void allow_descriptors(std::size_t count, std::string_view purpose);

bool is_readable(int descriptor);

/// Waits until one of `readable` can be read, or `writable` can be written. Negative descriptors
/// are ignored. Returns whether `writable` can be written.
bool await(std::initializer_list<int> readable, Time timeout, int writable = -1);

/// A clock that skips long gaps between its owner's waits. So time during which the owner was
/// suspended, or blocked on its output, does not count as another process's silence.
class ActiveClock {
 public:
  /// Waits for a twentieth of a second at most.
  void await(std::initializer_list<int> readable);
  /// Updates the clock. Call this after waiting by some other means than await().
  void advance();
  [[nodiscard]] Time now() const { return now_; }

 private:
  Time now_{};
  Time last_time_ = steady_time();
};

}  // namespace roundel::detail
