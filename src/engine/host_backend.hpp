#pragma once

#include <span>
#include <vector>

#include "engine/operation.hpp"
#include "transport/allreduce.hpp"
#include "transport/spread.hpp"

namespace roundel::detail {

/// Carries out batches of tensors in host memory, one at a time.
class HostBackend {
 public:
  HostBackend(Network& network, Host& host);

  /// `operations` are the batch's entries. Both must outlive the task.
  Task run(const Batch& batch, std::span<Operation* const> operations);

  /// For a task that will not be finished.
  void abandon();

 private:
  Task allreduce(const Batch& batch, std::span<Operation* const> operations);
  Task broadcast(std::span<Operation* const> operations);
  Task allgather(const Batch& batch, std::span<Operation* const> operations);

  Network& network_;
  Host& host_;
  Allreduce allreduce_;
  Spread spread_;
  Pieces pieces_;
  std::vector<Spread::Source> sources_;
};

}  // namespace roundel::detail
