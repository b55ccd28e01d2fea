#include "core/config.hpp"

#include <array>
#include <cstdlib>
#include <string>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "core/fail.hpp"

namespace roundel::detail {
namespace {

struct Setting {
  std::string variable;
  std::string value;

  [[noreturn]] void reject(std::string_view expected) const {
    refuse("{}='{}' is not valid: expected {}", variable, value, expected);
  }
};

std::optional<Setting> find(std::string_view name) {
  for (const std::string_view prefix : {"ROUNDEL_", "HOROVOD_"}) {
    const std::string variable = fmt::format("{}{}", prefix, name);
    const char* text = std::getenv(variable.c_str());
    const std::string value = boost::trim_copy(std::string(text == nullptr ? "" : text));
    if (!value.empty()) return Setting{variable, value};
  }
  return std::nullopt;
}

std::size_t as_bytes(const Setting& setting) {
  const auto bytes = parse_byte_count(setting.value);
  if (!bytes) setting.reject("a whole number of bytes, such as 1048576, 64M or 2GiB");
  return *bytes;
}

bool as_switch(const Setting& setting) {
  for (const char* word : {"1", "true", "yes", "on"}) {
    if (boost::iequals(setting.value, word)) return true;
  }
  for (const char* word : {"0", "false", "no", "off"}) {
    if (boost::iequals(setting.value, word)) return false;
  }
  setting.reject("1 or 0");
}

LogLevel as_level(const Setting& setting) {
  constexpr std::array kNames{"trace", "debug", "info", "warning", "error", "fatal"};
  for (std::size_t level = 0; level < kNames.size(); ++level) {
    if (boost::iequals(setting.value, kNames[level])) return static_cast<LogLevel>(level);
  }
  setting.reject("trace, debug, info, warning, error or fatal");
}

}  // namespace

Config Config::from_environment() {
  Config config;
  if (const auto setting = find("FUSION_THRESHOLD")) config.fusion_threshold = as_bytes(*setting);
  if (const auto setting = find("ARENA_SIZE")) config.arena_size = as_bytes(*setting);
  if (const auto setting = find("SHARED_MEMORY")) config.shared_memory = as_switch(*setting);
  if (const auto setting = find("LOG_LEVEL")) config.log_level = as_level(*setting);
  return config;
}

}  // namespace roundel::detail
