// The GPU support of roundel-bench, including its baseline of direct NCCL calls.

#include "bench/gpu.hpp"
#include "nccl/runtime/cuda.hpp"
#include "nccl/runtime/library.hpp"

namespace roundel::nccl {
namespace {

using bench::Collective;

ncclDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::Float64: return ncclFloat64;
    case DType::Int32: return ncclInt32;
    case DType::Int64: return ncclInt64;
    default: return ncclFloat32;
  }
}

class CudaGpu final : public bench::Gpu {
 public:
  CudaGpu(int rank, int ranks, int local_rank, void (*share)(void*, int))
      : rank_(rank), ranks_(ranks), share_(share) {
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus), "counting the GPUs");
    gpu_ = local_rank % gpus;
    check(cudaSetDevice(gpu_), "cudaSetDevice");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0), "cudaStreamCreate");
  }

  Tensor allocate(std::size_t elements, DType dtype) override {
    Tensor tensor{
        nullptr, dtype, {static_cast<std::int64_t>(elements)}, {DeviceType::Cuda, gpu_, stream_}};
    check(cudaMalloc(&tensor.data, byte_size(tensor)), "cudaMalloc");
    tensor.owner = {tensor.data, cudaFree};
    check(cudaMemsetAsync(tensor.data, 0, byte_size(tensor), stream_), "cudaMemsetAsync");
    return tensor;
  }

  void copy(const Tensor& from, const Tensor& to) override {
    const auto kind =
        to.device.type == DeviceType::Cpu ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
    check(cudaMemcpyAsync(to.data, from.data, byte_size(from), kind, stream_), "cudaMemcpyAsync");
    synchronize();
  }

  void synchronize() override { check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

  bench::Call nccl_call(const bench::Problem& problem, const bench::Buffers& buffers) override {
    if (comm_ == nullptr) connect();
    return [this, problem, buffers] {
      Library::get().check(enqueue(problem, buffers), "the benchmark");
    };
  }

 private:
  void connect() {
    const Library& nccl = Library::get();
    ncclUniqueId id{};
    if (rank_ == 0) nccl.check(nccl.unique_id(&id), "ncclGetUniqueId");
    share_(&id, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    nccl.check(nccl.init(&comm_, ranks_, id, rank_, &config), "connecting the GPUs");
  }

  [[nodiscard]] ncclResult_t enqueue(const bench::Problem& problem,
                                     const bench::Buffers& buffers) const {
    const Library& nccl = Library::get();
    const ncclDataType_t type = type_of(buffers.input.dtype);
    auto* const in = static_cast<std::byte*>(buffers.input.data);
    auto* const out = static_cast<std::byte*>(buffers.output.data);
    const std::size_t share = problem.elements / ranks_;
    switch (problem.collective) {
      case Collective::Allreduce:
        return nccl.allreduce(in, out, problem.elements, type, ncclSum, comm_, stream_);
      case Collective::Broadcast:
        return nccl.broadcast(in, out, problem.elements, type, bench::kBroadcastRoot, comm_,
                              stream_);
      case Collective::Allgather: return nccl.allgather(in, out, share, type, comm_, stream_);
      case Collective::Reducescatter:
        return nccl.reducescatter(in, out, share, type, ncclSum, comm_, stream_);
      default: break;
    }
    nccl.group_start();
    for (int peer = 0; peer < ranks_; ++peer) {
      const std::size_t offset = peer * share * size_of(buffers.input.dtype);
      nccl.send(in + offset, share, type, peer, comm_, stream_);
      nccl.receive(out + offset, share, type, peer, comm_, stream_);
    }
    return nccl.group_end();
  }

  int rank_;
  int ranks_;
  void (*share_)(void*, int);
  int gpu_ = 0;
  cudaStream_t stream_ = nullptr;
  ncclComm_t comm_ = nullptr;
};

}  // namespace
}  // namespace roundel::nccl

extern "C" ROUNDEL_API roundel::bench::OpenGpu roundel_bench_open_gpu;

roundel::bench::Gpu* roundel_bench_open_gpu(int rank, int ranks, int local_rank,
                                            void (*share)(void*, int)) {
  return new roundel::nccl::CudaGpu(rank, ranks, local_rank, share);
}
