#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "protocol/messages.hpp"
#include "roundel/engine.hpp"

namespace roundel::detail {

/// One collective on one tensor. From submission until `ended`, only the engine touches it.
struct Operation {
  std::string name;
  Signature signature;
  const void* input = nullptr;
  std::shared_ptr<void> input_owner;
  /// For allgather, the input's first dimension.
  std::int64_t rows = 0;
  std::size_t input_bytes = 0;
  Tensor output;

  /// A collective of another kind under the same name, which is negotiated when this one has ended.
  std::shared_ptr<Operation> successor;

  std::optional<Error> error;
  /// The store publishes `output` and `error`.
  std::atomic<bool> ended{false};
};

using OperationPtr = std::shared_ptr<Operation>;

// These check all that one rank can check alone, and throw an Error that names the operation.
// Without an output, the operation is in place.
OperationPtr make_allreduce(Tensor&& input, Tensor* output, AllreduceOptions&& options);
OperationPtr make_broadcast(Tensor&& input, Tensor* output, BroadcastOptions&& options, int size);
OperationPtr make_allgather(Tensor&& input, AllgatherOptions&& options);
OperationPtr make_barrier(BarrierOptions&& options);

}  // namespace roundel::detail
