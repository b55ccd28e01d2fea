#include "launcher/cli/misspelling.hpp"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include <fmt/format.h>

#include "launcher/cli/parse.hpp"
#include "util/config.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kMostEdits = 2;

/// Only some time settings have the unit in their names, so users easily drop or add it.
std::string_view without_unit(std::string_view name) {
  constexpr std::string_view kUnit = "_SECONDS";
  return name.substr(0, name.size() - (name.ends_with(kUnit) ? kUnit.size() : 0));
}

bool are_close(std::string_view left, std::string_view right) {
  const std::size_t gap = std::max(left.size(), right.size()) - std::min(left.size(), right.size());
  return gap <= kMostEdits && edits_between(left, right) <= kMostEdits;
}

}  // namespace

void warn_of_misspelt_settings() {
  const Words settings = detail::setting_variables();
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    // Take the first match: the settings' names differ too much for a name to be close to two.
    const auto meant = std::ranges::find_if(settings, [&](std::string_view setting) {
      return are_close(name, setting) || are_close(without_unit(name), without_unit(setting));
    });
    if (meant == settings.end() || *meant == name) continue;
    std::cerr << fmt::format("roundelrun: warning: {} is not a setting; did you mean '{}'?\n",
                             in_quotes(name), *meant);
  }
}

}  // namespace roundel::launcher
