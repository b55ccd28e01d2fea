#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "roundel/export.h"
#include "roundel/tensor.hpp"

namespace roundel {

namespace detail {
struct Members;
}

/// The ranks that take part in an operation. Each set has names of its own, and sets may overlap.
///
/// A set is a plain value: operations pair when their sets have the same ranks. So a rank may make
/// or drop one at any time, and ranks outside it need not know of it.
class ROUNDEL_API ProcessSet {
 public:
  /// All ranks.
  ProcessSet() = default;

  /// @param ranks Ranks of the job, in any order.
  /// @throws Error InvalidArgument if there are none, or one is negative or repeated.
  explicit ProcessSet(std::vector<int> ranks);

  /// @return The ranks in ascending order, or none for the set of all ranks.
  [[nodiscard]] std::span<const int> ranks() const noexcept;

 private:
  friend struct detail::Members;
  std::shared_ptr<const detail::Members> members_;
};

/// The result is `postscale * op(prescale * x)` over the ranks' `x`.
struct AllreduceOptions {
  std::string name{};
  ReduceOp op = ReduceOp::Average;
  double prescale = 1.0;
  double postscale = 1.0;
  Compression compression = Compression::None;
  ProcessSet process_set{};
};

/// Every op but Adasum.
using ReducescatterOptions = AllreduceOptions;

struct BroadcastOptions {
  std::string name{};
  /// A rank of the job, not a position in the set.
  int root = 0;
  ProcessSet process_set{};
};

struct AllgatherOptions {
  std::string name{};
  ProcessSet process_set{};
};

struct AlltoallOptions {
  std::string name{};
  /// How many rows go to each member, in order. Without them, all get equally many.
  std::vector<std::int64_t> splits{};
  ProcessSet process_set{};
};

struct BarrierOptions {
  std::string name{};
  ProcessSet process_set{};
};

}  // namespace roundel
