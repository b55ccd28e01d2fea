#include "bench/calls.hpp"

#include "transport/mpi/library/mpi.hpp"

namespace roundel::bench {

using detail::Mpi;
using detail::mpi;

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
    default: return [=] { engine.barrier().wait(); };
  }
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
  const Mpi::Comm world = mpi().world();
  const DType type = buffers.input.dtype;
  const auto all = static_cast<int>(problem.elements);
  const auto share = static_cast<int>(problem.share());
  void* const in = buffers.input.data;
  void* const out = buffers.output.data;
  switch (problem.collective) {
    case Collective::Allreduce:
      return [=] { mpi().allreduce(out, all, type, Mpi::Op::Sum, world); };
    case Collective::Broadcast: return [=] { mpi().bcast(out, all, type, kBroadcastRoot, world); };
    case Collective::Allgather: return [=] { mpi().allgather(in, out, share, type, world); };
    case Collective::Alltoall: return [=] { mpi().alltoall(in, out, share, type, world); };
    case Collective::Reducescatter:
      return [=] { mpi().reduce_scatter_block(in, out, share, type, world); };
    default: return [=] { mpi().barrier(world); };
  }
}

}  // namespace roundel::bench
