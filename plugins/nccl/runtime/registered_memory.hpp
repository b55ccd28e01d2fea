#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "nccl/runtime/cuda.hpp"

namespace roundel::nccl {

/// Memory that communicators can register, so that NCCL works on it without copies of its own.
///
/// If one rank passes registered memory to an NCCL call, all must. But a program may give this
/// memory to any collective, on one rank alone. So it is mapped twice: the program gets an address
/// that NCCL does not know, and only jobs that all ranks have agreed on use the other.
class RegisteredMemory {
 public:
  /// Throws if NCCL is too old, or the GPU cannot give such memory or would gain nothing from it.
  RegisteredMemory(int gpu, std::size_t bytes);
  RegisteredMemory(const RegisteredMemory&) = delete;
  RegisteredMemory& operator=(const RegisteredMemory&) = delete;
  ~RegisteredMemory() { free(); }

  [[nodiscard]] void* program_address() const;
  [[nodiscard]] void* nccl_address() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Set once the program and the GPU have stopped using the memory. Communicators then deregister
  /// it.
  std::atomic<bool> is_released{false};

 private:
  void map_again(int gpu);
  void free();

  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  CUdeviceptr second_address_ = 0;
  bool is_mapped_again_ = false;
};

/// A GPU's RegisteredMemory, by the program's address. Any thread may call it.
class RegisteredAllocations {
 public:
  explicit RegisteredAllocations(int gpu) : gpu_(gpu) {}

  void* allocate(std::size_t bytes);
  /// Waits for the GPU, as cudaFree does, since the program may use the memory in any stream.
  void release(const void* data);
  [[nodiscard]] std::shared_ptr<RegisteredMemory> at(const void* data);

 private:
  int gpu_;
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<RegisteredMemory>> allocations_;
};

}  // namespace roundel::nccl
