#pragma once

#include <future>
#include <string>
#include <thread>

#include "util/time.hpp"

namespace roundel::detail {

/// Prints a warning to standard error once a period until it is destroyed. It covers waits that no
/// engine monitors, which would otherwise be silent. A period of zero switches it off.
class PeriodicWarning {
 public:
  /// The warning is "has waited 60 s " and then `subject`.
  PeriodicWarning(Time period, std::string subject);
  PeriodicWarning(const PeriodicWarning&) = delete;
  PeriodicWarning& operator=(const PeriodicWarning&) = delete;
  ~PeriodicWarning() { over_.set_value(); }

 private:
  std::promise<void> over_;
  std::jthread thread_;
};

}  // namespace roundel::detail
