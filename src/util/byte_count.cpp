#include "util/byte_count.hpp"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdint>

#include <fmt/format.h>

namespace roundel::detail {

std::optional<std::size_t> parse_byte_count(std::string_view text) {
  std::size_t count = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc{}) return std::nullopt;

  std::string unit(rest, text.data() + text.size());
  unit.erase(0, unit.find_first_not_of(' '));
  for (char& letter : unit) letter = static_cast<char>(std::tolower(letter));
  if (unit.empty() || unit == "b") return count;

  const std::size_t power = std::string_view("kmgt").find(unit.front());
  const std::string tail = unit.substr(1);
  if (power == std::string_view::npos || !(tail.empty() || tail == "b" || tail == "ib")) {
    return std::nullopt;
  }
  const std::size_t shift = 10 * (power + 1);
  if (count > (SIZE_MAX >> shift)) return std::nullopt;
  return count << shift;
}

std::string format_byte_count(std::size_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  int unit = 0;
  for (std::size_t whole = bytes; whole >= kKiB; whole /= kKiB) ++unit;
  const double value = std::ldexp(static_cast<double>(bytes), -10 * unit);
  return fmt::format("{:.4g} {}", value, kUnits[unit]);
}

}  // namespace roundel::detail
