#pragma once

#include <memory>
#include <string>
#include <vector>

#include "roundel/options.hpp"

namespace roundel::detail {

struct Members {
  /// In ascending order.
  std::vector<int> ranks;
  std::string scope;

  /// Null for all ranks. Throws unless the set lies within the job and holds `rank`.
  static std::shared_ptr<const Members> of(const ProcessSet& set, int rank, int job_size);
};

}  // namespace roundel::detail
