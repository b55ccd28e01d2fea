#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "util/byte_count.hpp"

namespace roundel::detail {

/// Two cache lines, because processors fetch neighbouring lines in pairs.
constexpr std::size_t kCacheSeparation = 128;

/// A ring of bytes in shared memory, with one writer and one reader.
struct SharedPipe {
  static constexpr std::size_t kCapacity = 64 * kKiB;

  // Running byte counts. A store to `written` publishes the bytes, and a store to `read` frees
  // their space.
  alignas(kCacheSeparation) std::atomic<std::uint64_t> written;
  alignas(kCacheSeparation) std::atomic<std::uint64_t> read;
  alignas(kCacheSeparation) std::array<char, kCapacity> bytes;
};

/// Writes messages of any length. What does not fit waits in a backlog.
class PipeWriter {
 public:
  explicit PipeWriter(SharedPipe& pipe) : pipe_(&pipe) {}

  void queue(std::string_view message);
  /// Returns whether any bytes moved.
  bool flush();
  [[nodiscard]] bool flushed() const { return backlog_.empty(); }

 private:
  SharedPipe* pipe_;
  std::string backlog_;
  std::size_t backlog_sent_ = 0;
  // Private copies: reading the shared totals would take their cache lines from the reader.
  std::uint64_t written_ = 0;
  std::uint64_t known_read_ = 0;
};

class PipeReader {
 public:
  explicit PipeReader(SharedPipe& pipe) : pipe_(&pipe) {}

  /// Returns whether any bytes arrived.
  bool fill();
  /// Returns whether it freed room that the writer may be waiting for.
  bool acknowledge();
  /// Takes the next whole message, valid until the next fill().
  bool next(std::string_view& message);
  /// Whether bytes have arrived that next() has not taken.
  [[nodiscard]] bool has_part() const { return arrived_taken_ < arrived_.size(); }

 private:
  SharedPipe* pipe_;
  std::string arrived_;
  std::size_t arrived_taken_ = 0;
  std::uint64_t read_ = 0;
  std::uint64_t acknowledged_ = 0;
};

}  // namespace roundel::detail
