#pragma once

#include <map>

#include "launcher/process/job_spec.hpp"
#include "status/time_report.hpp"

namespace roundel::launcher {

/// The table of --summary. Each rank's reports add up.
class Summary {
 public:
  void add(int rank, const detail::TimeReport& report);
  [[nodiscard]] Words lines() const;

 private:
  struct Row {
    double computing = 0;
    double communicating = 0;
    double waiting = 0;
    /// By the rank that it waited for.
    std::map<int, double> awaited;

    [[nodiscard]] double total() const { return computing + communicating + waiting; }
    [[nodiscard]] std::string text(int rank) const;
  };

  std::map<int, Row> rows_;
};

}  // namespace roundel::launcher
