#pragma once

#include <optional>
#include <string>

namespace roundel::detail {

/// Returns an environment variable, or an empty string if it is not set.
std::string variable(const std::string& name);

/// Returns nothing if the variable is not set. Throws an Error if it is no whole number.
std::optional<int> number_in(const std::string& name);

}  // namespace roundel::detail
