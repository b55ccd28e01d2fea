#include "os/environment.hpp"

#include <charconv>
#include <cstdlib>

#include "util/fail.hpp"

namespace roundel::detail {

std::string variable(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

std::optional<int> number_in(const std::string& name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  int number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc{} || stop != end) refuse("{}='{}' is not a whole number", name, text);
  return number;
}

}  // namespace roundel::detail
