#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace roundel::detail {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = 1024 * kKiB;
constexpr std::size_t kHugePage = 2 * kMiB;

constexpr std::size_t divide_up(std::size_t value, std::size_t by) { return (value + by - 1) / by; }
constexpr std::size_t round_up(std::size_t value, std::size_t to) {
  return divide_up(value, to) * to;
}

/// Reads "4096", "64K", "64 MB" or "2GiB". Every suffix is a power of 1024.
std::optional<std::size_t> parse_byte_count(std::string_view text);

/// Returns "512 B" or "1.5 MiB".
std::string format_byte_count(std::size_t bytes);

}  // namespace roundel::detail
