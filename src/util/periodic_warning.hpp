#pragma once

#include <future>
#include <string>
#include <thread>

#include "util/time.hpp"

namespace roundel::detail {

/// Warns on standard error once a period for as long as it lives. It is for waits that no engine
/// watches over, which would otherwise be silent. A period of zero switches it off.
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
