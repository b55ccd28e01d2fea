// What the plugin's host code needs beside CUDA's runtime calls.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace roundel::nccl {

/// Throws an Error that names the call, and the remedy where there is one.
void check(cudaError_t status, std::string_view call);

/// Makes a card current for as long as it lives.
///
/// It goes through the driver, since restoring a thread's default with cudaSetDevice would start a
/// context on card 0 in every rank.
class OnCard {
 public:
  explicit OnCard(int index);
  OnCard(const OnCard&) = delete;
  OnCard& operator=(const OnCard&) = delete;
  ~OnCard();

 private:
  CUcontext before_ = nullptr;
};

}  // namespace roundel::nccl
