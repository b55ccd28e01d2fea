// For a real GPU, or the stand-in.

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <stdexcept>
#include <thread>

#include "support/engine.hpp"

namespace roundel::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class CudaAccelerator final : public Accelerator {
 public:
  explicit CudaAccelerator(int gpu) : gpu_(gpu) {
    check(cudaSetDevice(gpu_));
    check(cudaStreamCreateWithPriority(&idle_, cudaStreamNonBlocking, 0));
    // The first is the default stream. They stay, since outputs are freed in them.
    for (std::size_t index = 1; index < streams_.size(); ++index)
      check(cudaStreamCreateWithPriority(&streams_[index], cudaStreamNonBlocking, 0));
  }

  Device next_device() override {
    return {DeviceType::Cuda, gpu_, streams_[turn_++ % streams_.size()]};
  }

  std::shared_ptr<void> upload(const void* data, std::size_t bytes, void* stream) override {
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(data) % 16;
    void* block = nullptr;
    check(cudaSetDevice(gpu_));
    check(cudaMallocAsync(&block, offset + bytes, idle_));
    check(cudaStreamSynchronize(idle_));
    void* const copy = static_cast<std::byte*>(block) + offset;
    check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyHostToDevice,
                          static_cast<cudaStream_t>(stream)));
    // If the engine refuses the tensor, nothing else waits for the upload.
    cudaEvent_t uploaded = nullptr;
    check(cudaEventCreateWithFlags(&uploaded, cudaEventDisableTiming));
    check(cudaEventRecord(uploaded, static_cast<cudaStream_t>(stream)));
    return {copy, [block, uploaded, gpu = gpu_, idle = idle_](void*) {
              cudaSetDevice(gpu);
              while (cudaEventQuery(uploaded) == cudaErrorNotReady) std::this_thread::yield();
              cudaEventDestroy(uploaded);
              cudaFreeAsync(block, idle);
            }};
  }

  void download(void* to, const void* from, std::size_t bytes, void* stream) override {
    check(cudaSetDevice(gpu_));
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost,
                          static_cast<cudaStream_t>(stream)));
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
  }

 private:
  int gpu_;
  cudaStream_t idle_ = nullptr;
  std::array<cudaStream_t, 3> streams_{};
  std::atomic<std::size_t> turn_{0};
};

}  // namespace

std::shared_ptr<Accelerator> accelerator_for(const roundel::Engine& engine) {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  return std::make_shared<CudaAccelerator>(engine.rank() % gpus);
}

}  // namespace roundel::test
