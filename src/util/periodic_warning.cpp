#include "util/periodic_warning.hpp"

#include <unistd.h>

#include <cstdio>

namespace roundel::detail {

PeriodicWarning::PeriodicWarning(Time period, std::string subject) {
  if (period == Time::zero()) return;
  thread_ = std::jthread([period, subject = std::move(subject), over = over_.get_future()] {
    for (int count = 1; over.wait_for(period) == std::future_status::timeout; ++count) {
      static_cast<void>(std::fprintf(stderr, "roundel: process %d: warning: has waited %s %s\n",
                                     getpid(), format_time(count * period).c_str(),
                                     subject.c_str()));
    }
  });
}

}  // namespace roundel::detail
