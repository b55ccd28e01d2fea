#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/job/console.hpp"

namespace roundel::launcher {

/// Runs the host discovery script again and again, without waiting for it.
class Discovery {
 public:
  Discovery(const ElasticOptions& options, Time timeout, Console& console)
      : options_(&options), timeout_(timeout), console_(&console) {}
  Discovery(const Discovery&) = delete;
  Discovery& operator=(const Discovery&) = delete;
  ~Discovery() { end_script(); }

  /// Returns the hosts if a run of the script has just finished. A failed run only causes a
  /// warning.
  std::optional<std::vector<HostInfo>> poll(Time now);

 private:
  std::optional<std::vector<HostInfo>> advance(Time now);
  [[nodiscard]] std::vector<HostInfo> read_hosts();
  void end_script();

  const ElasticOptions* options_;
  Time timeout_;
  Console* console_;
  pid_t script_ = 0;
  Descriptor stdout_;
  Descriptor stderr_;
  std::string output_;
  std::string errors_;
  Time started_{};
  Time next_start_{};
  std::vector<HostInfo> accepted_;
  std::string warning_;
};

}  // namespace roundel::launcher
