#include "util/config.hpp"

#include <array>
#include <cstdlib>
#include <string>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "util/fail.hpp"
#include "util/number.hpp"
#include "util/paths.hpp"

namespace roundel::detail {
namespace {

constexpr std::array<std::string_view, 2> kPrefixes{"ROUNDEL_", "HOROVOD_"};

struct Setting {
  std::string variable;
  std::string value;

  [[noreturn]] void reject(std::string_view expected) const {
    refuse("{}='{}' is not valid: expected {}", variable, value, expected);
  }
};

std::optional<Setting> find(std::string_view name) {
  for (const std::string_view prefix : kPrefixes) {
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

std::uint64_t as_count(const Setting& setting) {
  const auto count = parse_number<std::uint64_t>(setting.value);
  if (!count) setting.reject("a whole number, or 0 for never");
  return *count;
}

std::chrono::nanoseconds as_time(const Setting& setting) {
  const double seconds = parse_number<double>(setting.value).value_or(-1);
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

std::string as_text(const Setting& setting) { return setting.value; }

bool as_inverted_switch(const Setting& setting) { return !as_switch(setting); }

std::size_t as_device_buffer(const Setting& setting) {
  const std::size_t bytes = as_bytes(setting);
  if (bytes < kMiB || bytes > 2048 * kMiB) setting.reject("1M to 2G");
  return bytes;
}

template <auto Field, auto Parse>
void set(Config& config, const Setting& setting) {
  config.*Field = Parse(setting);
}

void set_start_timeout(Config& config, const Setting& setting) {
  config.start_timeout = config.rendezvous_timeout = as_time(setting);
}

void disable_stall_check(Config& config, const Setting& setting) {
  if (as_switch(setting)) config.stall_warning = config.stall_timeout = {};
}

void set_timeline(Config& config, const Setting& setting) {
  // Horovod needs DYNAMIC before it allows start_timeline().
  if (setting.value != "DYNAMIC" && setting.value != "0")
    config.timeline = local_path(setting.value);
}

struct SettingDefinition {
  /// The environment variable, without its prefix.
  std::string_view name;
  void (*apply)(Config&, const Setting&);
};

/// The engine's settings. They apply in this order, so STALL_CHECK_DISABLE overrides the times.
constexpr auto kDefinitions = std::to_array<SettingDefinition>({
    {"FUSION_THRESHOLD", set<&Config::fusion_threshold, as_bytes>},
    {"ARENA_SIZE", set<&Config::arena_size, as_bytes>},
    {"SHARED_MEMORY", set<&Config::shared_memory, as_switch>},
    {"LOG_LEVEL", set<&Config::log_level, as_level>},
    {"LOG_HIDE_TIME", set<&Config::log_time, as_inverted_switch>},
    {"DEADLOCK_TIMEOUT_SECONDS", set<&Config::deadlock_timeout, as_time>},
    {"PEER_TIMEOUT_SECONDS", set<&Config::peer_timeout, as_time>},
    {"START_TIMEOUT", set_start_timeout},
    {"STALL_CHECK_TIME_SECONDS", set<&Config::stall_warning, as_time>},
    {"STALL_SHUTDOWN_TIME_SECONDS", set<&Config::stall_timeout, as_time>},
    {"STALL_CHECK_DISABLE", disable_stall_check},
    {"VERIFY_EVERY", set<&Config::verify_every, as_count>},
    {"TIMELINE", set_timeline},
    {"DEVICE_BUFFER", set<&Config::device_buffer, as_device_buffer>},
    {"REPRODUCIBLE", set<&Config::reproducible, as_switch>},
    {"REGISTER_BUCKETS", set<&Config::register_buckets, as_switch>},
    {"TENSORFLOW_STAGING", set<&Config::tensorflow_staging, as_switch>},
    {"CUDA_PLUGIN", set<&Config::cuda_plugin, as_text>},
});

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
  if (boost::iequals(text, "warn")) return LogLevel::Warning;
  constexpr std::array kNames{"trace", "debug", "info", "warning", "error", "fatal"};
  for (std::size_t level = 0; level < kNames.size(); ++level) {
    if (boost::iequals(text, kNames[level])) return static_cast<LogLevel>(level);
  }
  return std::nullopt;
}

std::vector<std::string> setting_variables() {
  // Only the launcher, the MPI loader or the GPU plugin reads these.
  std::vector<std::string> variables{"ROUNDEL_MPI", "ROUNDEL_MPIEXEC", "ROUNDEL_NCCL_LIBRARY",
                                     "ROUNDEL_ELASTIC_TIMEOUT", "HOROVOD_ELASTIC_TIMEOUT"};
  for (const SettingDefinition& definition : kDefinitions) {
    for (const std::string_view prefix : kPrefixes)
      variables.push_back(fmt::format("{}{}", prefix, definition.name));
  }
  return variables;
}

Config Config::from_environment() {
  Config config;
  for (const SettingDefinition& definition : kDefinitions) {
    if (const auto setting = find(definition.name)) definition.apply(config, *setting);
  }
  return config;
}

}  // namespace roundel::detail
