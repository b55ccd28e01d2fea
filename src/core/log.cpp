#include "core/log.hpp"

#include <cstdio>

#include <fmt/format.h>

namespace roundel::detail {

void Log::write(LogLevel level, std::string_view label, std::string_view message) const {
  if (level < threshold_) return;
  // fmt::print would throw when standard error is closed.
  const std::string line = fmt::format("roundel: rank {}: {}: {}\n", rank_, label, message);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace roundel::detail
