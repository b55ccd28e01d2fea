#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace roundel::detail {

/// Returns nothing unless the whole text is a number that fits the type.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && stop == text.data() + text.size() ? std::optional(number)
                                                                   : std::nullopt;
}

}  // namespace roundel::detail
