#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace roundel::sparse::detail {

using Path = std::filesystem::path;

/// Files of any size are read and written in pieces of about this many bytes.
constexpr std::size_t kPieceBytes = 2 << 20;

/// XXH3 with 64 bits.
class Checksum {
 public:
  Checksum();
  ~Checksum();
  void add(std::span<const std::byte> bytes);
  /// Sixteen hexadecimal digits.
  [[nodiscard]] std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// An open file, whose errors name the path.
class File {
 public:
  enum class Mode : std::uint8_t { Read, Create };

  File(Path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const;
  void read(std::uint64_t offset, std::span<std::byte> bytes) const;
  [[nodiscard]] std::string checksum() const;
  void append(std::span<const std::byte> bytes) const;
  /// Returns when the file, or a folder's entries, would outlast a power cut.
  void sync() const;

 private:
  [[noreturn]] void fail_to(std::string_view verb) const;

  Path path_;
  int descriptor_;
};

/// Sixteen random hexadecimal digits.
std::string unique_token();

/// Puts a synced file in the place of another, so that one or the other is always there.
void replace(const Path& with, const Path& target);

}  // namespace roundel::sparse::detail
