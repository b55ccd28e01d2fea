#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

namespace roundel::launcher {

/// A flag, or a key of the config file, that only sets an environment variable.
struct EnvFlag {
  enum class Kind { Count, Number, Seconds, Mebibytes, Text, Level, Switch, InvertedSwitch };

  /// The flag without its dashes. A switch has a second form that starts with "no-".
  std::string_view flag;
  /// The key in the config file, as "section.key", or empty.
  std::string_view key;
  /// The variable's name without its prefix.
  std::string_view variable;
  Kind kind;

  [[nodiscard]] bool is_switch() const { return kind >= Kind::Switch; }
  /// Returns the variable's value. Throws an Error that starts with `subject` if the text is wrong.
  [[nodiscard]] std::string value_for(std::string_view subject, const std::string& text) const;
};

std::span<const EnvFlag> env_flags();

/// The variables' values, keyed by EnvFlag::variable.
using Settings = std::map<std::string, std::string>;

}  // namespace roundel::launcher
