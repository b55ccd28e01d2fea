#pragma once

#include <ostream>
#include <vector>

#include "bench/hosts.hpp"
#include "bench/measure.hpp"
#include "bench/options.hpp"

namespace roundel::bench {

/// Prints a table for each collective row by row, or one JSON object at the end.
class Report {
 public:
  Report(std::ostream& out, const Options& options, int ranks, std::vector<HostRanks> hosts);

  void add(const Row& row);
  void finish() const;

 private:
  void start_table(const Row& row) const;

  std::ostream& out_;
  const Options& options_;
  int ranks_;
  std::vector<HostRanks> hosts_;
  std::vector<Row> rows_;
};

}  // namespace roundel::bench
