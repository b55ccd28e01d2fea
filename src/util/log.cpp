#include "util/log.hpp"

#include <cstdio>

#include "util/time.hpp"

namespace roundel::detail {

void Log::write(LogLevel level, std::string_view label, std::string_view message) const {
  if (level < threshold_) return;
  // fmt::print would throw when standard error is closed.
  const std::string line =
      fmt::format("{}roundel: rank {}: {}: {}\n", with_time_ ? format_now("[%F %T] ") : "", rank_,
                  label, message);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace roundel::detail
