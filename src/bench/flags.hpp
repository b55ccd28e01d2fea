#pragma once

#include <map>
#include <string>
#include <string_view>

namespace roundel::bench {

/// The command line's flags as text, by their long names.
class Flags {
 public:
  /// Throws an Error for a word that is no flag, or a flag that lacks its value.
  Flags(int argc, char** argv);

  [[nodiscard]] bool has(const std::string& name) const { return given_.contains(name); }
  /// The value that was given, or the default.
  [[nodiscard]] std::string text(const std::string& name) const;
  /// These throw an Error if the value is no such number.
  [[nodiscard]] int integer(const std::string& name) const;
  [[nodiscard]] double real(const std::string& name) const;

 private:
  std::map<std::string, std::string> given_;
};

std::string usage();

}  // namespace roundel::bench
