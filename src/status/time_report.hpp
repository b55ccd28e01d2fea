#pragma once

#include <sstream>
#include <string>

#include <fmt/format.h>

namespace roundel::detail {

/// `roundelrun --summary` sets it.
constexpr const char* kSummaryVariable = "ROUNDEL_INTERNAL_SUMMARY";

/// Where a rank's time went since its last report, in seconds. A figure is negative if it corrects
/// an earlier report, which came in the middle of a wait.
struct TimeReport {
  double computing = 0;
  double communicating = 0;
  double waiting = 0;
  /// The rank that it has waited for the longest, or -1, and for how long.
  int awaited_rank = -1;
  double awaited_for = 0;

  [[nodiscard]] std::string encode() const {
    return fmt::format("{} {} {} {} {}", computing, communicating, waiting, awaited_rank,
                       awaited_for);
  }

  static TimeReport decode(const std::string& text) {
    TimeReport report;
    std::istringstream(text) >> report.computing >> report.communicating >> report.waiting >>
        report.awaited_rank >> report.awaited_for;
    return report;
  }
};

}  // namespace roundel::detail
