// Compares mirrored variables when all processes exit. It does not use the engine: a rank that
// exits early must fail the other ranks' operations at once, so its engine has already stopped.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/rounding.hpp"
#include "roundel/export.h"

namespace roundel::detail {

struct FinalValue {
  /// The same on all ranks that should hold the same value.
  std::uint64_t key = 0;
  /// The rank within its own job, which may use only some of the launcher's processes.
  std::int64_t rank = 0;
  Projection projection{};
};

/// Keeps values for the comparison, in place of the earlier ones of the same `owner`.
ROUNDEL_API void keep_for_exit(const std::string& owner, std::vector<std::string> labels,
                               std::vector<FinalValue> values);

[[nodiscard]] std::vector<FinalValue> kept_values();

/// The error's text, or none if the values of all processes agree with this one's.
[[nodiscard]] std::string describe_drift(const std::vector<FinalValue>& everyones);

}  // namespace roundel::detail
