#pragma once

#include <string>
#include <vector>

#include "roundel/sparse/table.hpp"

namespace roundel::sparse::detail {

/// Places each new table so that the load on the busiest ranks grows as little as possible.
class Planner {
 public:
  explicit Planner(int size) : loads_(size) {}

  [[nodiscard]] Placement choose(TableOptions options) const;
  void add(const TableOptions& options);

  static std::string describe(const std::vector<TableOptions>& tables, int size);

 private:
  /// In bytes. They are doubles, which cannot overflow and round the same way on all ranks.
  struct Load {
    double memory = 0;
    double traffic = 0;
  };

  [[nodiscard]] double cost() const;

  std::vector<Load> loads_;
};

}  // namespace roundel::sparse::detail
