#pragma once

#include <algorithm>
#include <span>

#include "collectives/active_group.hpp"
#include "engine/device/device_group.hpp"
#include "engine/operations/operation.hpp"

namespace roundel::detail {

/// A batch as one rank has to carry it out.
struct BatchContext {
  const Batch& batch;
  /// By entry.
  std::span<Operation* const> operations;
  /// The members that have not joined.
  ActiveGroup& group;
  std::span<const int> members;
  /// Null in host memory.
  DeviceGroup* device = nullptr;

  [[nodiscard]] const Action& action() const { return operations.front()->action(); }
  /// Where a rank of the group stands among the members.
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
