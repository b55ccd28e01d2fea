#pragma once

#include <ostream>
#include <vector>

#include "bench/measure.hpp"
#include "bench/options.hpp"

namespace roundel::bench {

/// Prints a table row by row, or one JSON object at the end.
class Report {
 public:
  Report(std::ostream& out, const Options& options, int ranks, int hosts);

  void add(const Row& row);
  void finish() const;

 private:
  [[nodiscard]] double bus_factor() const { return 2.0 * (ranks_ - 1) / ranks_; }

  std::ostream& out_;
  const Options& options_;
  int ranks_;
  int hosts_;
  std::vector<Row> rows_;
};

}  // namespace roundel::bench
