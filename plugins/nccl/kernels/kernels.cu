#undef NDEBUG  // The kernel that fails needs assert().
#include <cassert>

#include "nccl/kernels/fold_kernels.hpp"
#include "nccl/kernels/move_kernel.hpp"

namespace roundel::nccl {

// Under MPS, __trap() would stop the other processes on the GPU too.
__device__ void run_thread(const FailContext& /*none*/, unsigned /*block*/, unsigned thread) {
  assert(thread != 0 && "Roundel has stopped this process's GPU: see the error in its log");
}

template <class Arguments>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Arguments arguments) {
  run_thread(arguments, blockIdx.x, threadIdx.x);
}

// A plain copy needs far fewer registers than a conversion, so more of its blocks run at once.
template <class Arguments>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Arguments move) {
  copy_bytes(move, blockIdx.x, threadIdx.x);
}

template <class Arguments>
cudaError_t launch(const Arguments& arguments, unsigned blocks, cudaStream_t stream) {
  void* pointer = const_cast<Arguments*>(&arguments);
  if constexpr (requires { arguments.conversion; }) {
    if (arguments.conversion.from == DType::UInt8)
      return cudaLaunchKernel(copy_kernel<Arguments>, blocks, kThreads, &pointer, 0, stream);
  }
  return cudaLaunchKernel(kernel<Arguments>, blocks, kThreads, &pointer, 0, stream);
}

cudaError_t load_kernels() {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSuccess;
  const auto load = [&](auto* function) {
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, function);
  };
  load(kernel<SmallMove>);
  load(kernel<LargeMove>);
  load(copy_kernel<SmallMove>);
  load(copy_kernel<LargeMove>);
  load(kernel<Fold>);
  load(kernel<Products>);
  load(kernel<AdasumWeights>);
  load(kernel<FailContext>);
  return status;
}

template cudaError_t launch(const SmallMove&, unsigned, cudaStream_t);
template cudaError_t launch(const LargeMove&, unsigned, cudaStream_t);
template cudaError_t launch(const Fold&, unsigned, cudaStream_t);
template cudaError_t launch(const Products&, unsigned, cudaStream_t);
template cudaError_t launch(const AdasumWeights&, unsigned, cudaStream_t);
template cudaError_t launch(const FailContext&, unsigned, cudaStream_t);

}  // namespace roundel::nccl
