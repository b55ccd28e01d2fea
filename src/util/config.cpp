#include "util/config.hpp"

#include <array>
#include <charconv>
#include <cstdlib>
#include <string>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "util/fail.hpp"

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

template <class T>
std::optional<T> as_number(const Setting& setting) {
  T number{};
  const char* end = setting.value.data() + setting.value.size();
  const auto [stop, error] = std::from_chars(setting.value.data(), end, number);
  return error == std::errc{} && stop == end ? std::optional(number) : std::nullopt;
}

std::uint64_t as_count(const Setting& setting) {
  const auto count = as_number<std::uint64_t>(setting);
  if (!count) setting.reject("a whole number, or 0 for never");
  return *count;
}

std::chrono::nanoseconds as_time(const Setting& setting) {
  const double seconds = as_number<double>(setting).value_or(-1);
  if (seconds != 0 && !(seconds >= 0.1)) setting.reject("seconds from 0.1 up, or 0 for never");
  // Thirty years is in effect no timeout, and still fits in 64 bits of nanoseconds.
  return std::chrono::nanoseconds(static_cast<std::int64_t>(std::min(seconds, 1e9) * 1e9));
}

bool as_switch(const Setting& setting) {
  const auto on = parse_switch(setting.value);
  if (!on) setting.reject("1 or 0");
  return *on;
}

LogLevel as_level(const Setting& setting) {
  const auto level = parse_log_level(setting.value);
  if (!level) setting.reject(kLogLevelNames);
  return *level;
}

}  // namespace

std::optional<bool> parse_switch(std::string_view text) {
  for (const char* word : {"1", "true", "yes", "on"}) {
    if (boost::iequals(text, word)) return true;
  }
  for (const char* word : {"0", "false", "no", "off"}) {
    if (boost::iequals(text, word)) return false;
  }
  return std::nullopt;
}

std::optional<LogLevel> parse_log_level(std::string_view text) {
  constexpr std::array kNames{"trace", "debug", "info", "warning", "error", "fatal"};
  for (std::size_t level = 0; level < kNames.size(); ++level) {
    if (boost::iequals(text, kNames[level])) return static_cast<LogLevel>(level);
  }
  return std::nullopt;
}

Config Config::from_environment() {
  Config config;
  if (const auto setting = find("FUSION_THRESHOLD")) config.fusion_threshold = as_bytes(*setting);
  if (const auto setting = find("ARENA_SIZE")) config.arena_size = as_bytes(*setting);
  if (const auto setting = find("SHARED_MEMORY")) config.shared_memory = as_switch(*setting);
  if (const auto setting = find("LOG_LEVEL")) config.log_level = as_level(*setting);
  if (const auto setting = find("LOG_HIDE_TIME")) config.log_time = !as_switch(*setting);
  for (const auto& [name, time] : {std::pair{"DEADLOCK_TIMEOUT_SECONDS", &config.deadlock_timeout},
                                   {"PEER_TIMEOUT_SECONDS", &config.peer_timeout},
                                   {"START_TIMEOUT", &config.start_timeout},
                                   {"STALL_CHECK_TIME_SECONDS", &config.stall_warning},
                                   {"STALL_SHUTDOWN_TIME_SECONDS", &config.stall_timeout}}) {
    if (const auto setting = find(name)) *time = as_time(*setting);
  }
  if (const auto setting = find("STALL_CHECK_DISABLE"); setting && as_switch(*setting)) {
    config.stall_warning = config.stall_timeout = {};
  }
  if (const auto setting = find("VERIFY_EVERY")) config.verify_every = as_count(*setting);
  // Horovod needs DYNAMIC before it allows start_timeline().
  if (const auto setting = find("TIMELINE"); setting && setting->value != "DYNAMIC") {
    config.timeline = setting->value;
  }
  if (const auto setting = find("DEVICE_BUFFER")) {
    config.device_buffer = as_bytes(*setting);
    if (config.device_buffer < kMiB || config.device_buffer > 2048 * kMiB)
      setting->reject("1M to 2G");
  }
  if (const auto setting = find("REPRODUCIBLE")) config.reproducible = as_switch(*setting);
  if (const auto setting = find("CUDA_PLUGIN")) config.cuda_plugin = setting->value;
  return config;
}

}  // namespace roundel::detail
