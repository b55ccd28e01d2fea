#pragma once

#include <string_view>

namespace roundel::detail {

enum class LogLevel { Trace, Debug, Info, Warning, Error, Fatal };

/// Writes whole lines to standard error, marked with the rank.
class Log {
 public:
  Log(LogLevel threshold, int rank, bool with_time = false)
      : threshold_(threshold), rank_(rank), with_time_(with_time) {}

  void info(std::string_view message) const { write(LogLevel::Info, "info", message); }
  void warning(std::string_view message) const { write(LogLevel::Warning, "warning", message); }
  void error(std::string_view message) const { write(LogLevel::Error, "error", message); }

 private:
  void write(LogLevel level, std::string_view label, std::string_view message) const;

  LogLevel threshold_;
  int rank_;
  bool with_time_;
};

}  // namespace roundel::detail
