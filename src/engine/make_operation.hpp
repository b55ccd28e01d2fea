#pragma once

#include <span>

#include "collectives/fused_view.hpp"
#include "engine/operations/operation.hpp"

namespace roundel::detail {

/// What a program asks for. The tensors are moved from. No outputs means in place, or, where the
/// result has another shape, that the engine allocates them.
struct OpArguments {
  int rank;
  int job_size;
  LazyDeviceContext& lazy_context;
  std::span<Tensor> inputs{};
  std::span<Tensor> outputs{};
};

// These check all that one rank can check alone, and throw an Error that names the operation.
OperationPtr make_allreduce(const OpArguments& arguments, AllreduceOptions&& options);
OperationPtr make_reducescatter(const OpArguments& arguments, ReducescatterOptions&& options);
OperationPtr make_broadcast(const OpArguments& arguments, BroadcastOptions&& options);
OperationPtr make_allgather(const OpArguments& arguments, AllgatherOptions&& options);
OperationPtr make_alltoall(const OpArguments& arguments, AlltoallOptions&& options);
OperationPtr make_barrier(const OpArguments& arguments, BarrierOptions&& options);
OperationPtr make_join();
OperationPtr make_exit();

/// The rows of a reducescatter that go to one member. The first members get the remainder.
Range share_of_rows(std::int64_t rows, std::size_t position, std::size_t members);

}  // namespace roundel::detail
