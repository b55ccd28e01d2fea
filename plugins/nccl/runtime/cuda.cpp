#include "nccl/runtime/cuda.hpp"

#include "util/fail.hpp"

namespace roundel::nccl {
namespace {

std::string remedy_for(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
      return fmt::format(
          ". Install NVIDIA's driver for CUDA {}, or build Roundel with the Toolkit that matches "
          "the driver; `nvidia-smi` shows which that is",
          CUDART_VERSION / 1000);
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return ". Check CUDA_VISIBLE_DEVICES, and that the host has a GPU for each of its ranks";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return ". Build Roundel again with this GPU in ROUNDEL_CUDA_ARCHITECTURES";
    case cudaErrorMemoryAllocation:
      return ". The framework may hold it all: free some, as with torch.cuda.empty_cache(), or "
             "lower ROUNDEL_DEVICE_BUFFER";
    default: return {};
  }
}

struct CudaDriver {
  decltype(cuCtxGetCurrent)* get_current = DriverFunction("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_current = DriverFunction("cuCtxSetCurrent");
};

const CudaDriver& driver() {
  static const CudaDriver instance;
  return instance;
}

}  // namespace

void check(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  detail::fail(status == cudaErrorMemoryAllocation ? ErrorCode::OutOfMemory : ErrorCode::System,
               "CUDA failed in {}: {}{}", call, cudaGetErrorString(status), remedy_for(status));
}

DriverFunction::DriverFunction(const char* name) {
  check(cudaGetDriverEntryPointByVersion(name, &address_, 12000, cudaEnableDefault, nullptr),
        "finding the driver");
  if (address_ == nullptr) check(cudaErrorInsufficientDriver, name);
}

cudaError_t dedicate_thread_to(int gpu) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  const cudaError_t status = cudaSetDevice(gpu);
  return status == cudaSuccess ? cudaThreadExchangeStreamCaptureMode(&mode) : status;
}

OnGpu::OnGpu(int index) {
  driver().get_current(&before_);
  if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess) {
    check(status, fmt::format("choosing GPU {}", index));
  }
}

OnGpu::~OnGpu() { driver().set_current(before_); }

}  // namespace roundel::nccl
