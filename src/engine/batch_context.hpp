#pragma once

#include <algorithm>
#include <span>

#include "collectives/active_group.hpp"
#include "engine/device/device_group.hpp"
#include "engine/operations/operation.hpp"

namespace roundel::detail {

/// What one rank needs to run a batch.
struct BatchContext {
  const Batch& batch;
  /// One for each entry of the batch.
  std::span<Operation* const> operations;
  /// The members that have not joined.
  ActiveGroup& group;
  std::span<const int> members;
  /// Null if the tensors are in host memory.
  DeviceGroup* device = nullptr;

  [[nodiscard]] const Action& action() const { return operations.front()->action(); }
  /// The index in `members` of a rank of the active group.
  [[nodiscard]] std::size_t position_of(int rank) const {
    return std::lower_bound(members.begin(), members.end(), group.job_rank(rank)) - members.begin();
  }

  /// Calls `visit(input, output, type)` for every tensor.
  void for_each_tensor(auto&& visit) const {
    for (const Operation* operation : operations) {
      for (std::size_t index = 0; index < operation->inputs.size(); ++index) {
        visit(operation->inputs[index], static_cast<std::byte*>(operation->outputs[index].data),
              operation->signature.tensors[index]);
      }
    }
  }
};

}  // namespace roundel::detail
