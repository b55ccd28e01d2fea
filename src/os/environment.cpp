#include "os/environment.hpp"

#include <cstdlib>

#include "util/fail.hpp"
#include "util/number.hpp"

namespace roundel::detail {

std::string variable(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

std::optional<int> number_in(const std::string& name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  const std::optional<int> number = parse_number<int>(text);
  if (!number) refuse("{}='{}' is not a whole number", name, text);
  return number;
}

}  // namespace roundel::detail
