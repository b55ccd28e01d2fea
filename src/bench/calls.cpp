#include "bench/calls.hpp"

#include <mpi.h>

namespace roundel::bench {
namespace {

MPI_Datatype mpi_type_of(DType dtype) {
  switch (dtype) {
    case DType::Float64: return MPI_DOUBLE;
    case DType::Int32: return MPI_INT32_T;
    case DType::Int64: return MPI_INT64_T;
    default: return MPI_FLOAT;
  }
}

}  // namespace

Call roundel_call(const Engine& engine, Collective collective, const Buffers& buffers,
                  Compression compression) {
  const AllreduceOptions sum{.op = ReduceOp::Sum, .compression = compression};
  const Tensor& in = buffers.input;
  const Tensor& out = buffers.output;
  switch (collective) {
    case Collective::Allreduce: return [=] { engine.allreduce(in, sum).wait(); };
    case Collective::Broadcast:
      return [=] { engine.broadcast(in, {.root = kBroadcastRoot}).wait(); };
    case Collective::Allgather: return [=] { engine.allgather(in, out).wait(); };
    case Collective::Alltoall: return [=] { engine.alltoall(in, out).wait(); };
    case Collective::Reducescatter: return [=] { engine.reducescatter(in, out, sum).wait(); };
    case Collective::Barrier: break;
  }
  return [=] { engine.barrier().wait(); };
}

Call roundel_call(const Engine& engine, const std::vector<Tensor>& tensors,
                  Compression compression) {
  return [=] {
    std::vector<Work> works;
    works.reserve(tensors.size());
    for (const Tensor& tensor : tensors)
      works.push_back(engine.allreduce(tensor, {.op = ReduceOp::Sum, .compression = compression}));
    for (const Work& work : works) work.wait();
  };
}

Call mpi_call(const Problem& problem, const Buffers& buffers) {
  const MPI_Datatype type = mpi_type_of(buffers.input.dtype);
  const auto all = static_cast<int>(problem.elements);
  const auto share = static_cast<int>(problem.share());
  void* const in = buffers.input.data;
  void* const out = buffers.output.data;
  switch (problem.collective) {
    case Collective::Allreduce:
      return [=] { MPI_Allreduce(MPI_IN_PLACE, out, all, type, MPI_SUM, MPI_COMM_WORLD); };
    case Collective::Broadcast:
      return [=] { MPI_Bcast(out, all, type, kBroadcastRoot, MPI_COMM_WORLD); };
    case Collective::Allgather:
      return [=] { MPI_Allgather(in, share, type, out, share, type, MPI_COMM_WORLD); };
    case Collective::Alltoall:
      return [=] { MPI_Alltoall(in, share, type, out, share, type, MPI_COMM_WORLD); };
    case Collective::Reducescatter:
      return [=] { MPI_Reduce_scatter_block(in, out, share, type, MPI_SUM, MPI_COMM_WORLD); };
    case Collective::Barrier: break;
  }
  return [] { MPI_Barrier(MPI_COMM_WORLD); };
}

}  // namespace roundel::bench
