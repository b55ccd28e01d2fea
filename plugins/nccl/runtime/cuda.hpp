// Helpers around the CUDA runtime for the plugin's host code.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace roundel::nccl {

/// Throws an Error that names the call, and the remedy where there is one.
void check(cudaError_t status, std::string_view call);

/// Converts to a pointer to the driver's function of this name. Throws if the driver has none.
class DriverFunction {
 public:
  explicit DriverFunction(const char* name);

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_ = nullptr;
};

/// Makes the GPU current in a thread of the plugin's, and keeps that thread's calls from spoiling a
/// CUDA graph that the program is capturing.
cudaError_t dedicate_thread_to(int gpu);

/// Makes a GPU current for as long as it lives.
///
/// It goes through the driver, since restoring a thread's default with cudaSetDevice would start a
/// context on GPU 0 in every rank.
class OnGpu {
 public:
  explicit OnGpu(int index);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  CUcontext before_ = nullptr;
};

}  // namespace roundel::nccl
