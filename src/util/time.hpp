#pragma once

#include <array>
#include <chrono>
#include <ctime>
#include <string>

#include <fmt/format.h>

namespace roundel::detail {

/// A duration, or a moment on a steady clock.
using Time = std::chrono::nanoseconds;

/// The same for all processes of a machine.
inline Time steady_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

inline double to_seconds(Time time) { return std::chrono::duration<double>(time).count(); }

/// Returns "0.5 s" or "30 s".
inline std::string format_time(Time time) {
  const double seconds = to_seconds(time);
  return fmt::format("{:.{}f} s", seconds, seconds < 10 ? 1 : 0);
}

/// The local date and time, in a format of strftime's.
inline std::string format_now(const char* format) {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format, localtime_r(&now, &parts))};
}

}  // namespace roundel::detail
