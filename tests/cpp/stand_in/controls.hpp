// A stand-in for CUDA and NCCL, which is stricter than they are:
//
// - A stream runs only as far as something demands, so what no event orders comes too late.
// - A launch blocks while its stream's queue is full, and cudaFree waits for the whole GPU.
// - Device memory starts as rubbish. Touching it before its stream has allocated it, or once it is
//   freed, fails the GPU.
// - Ranks whose NCCL calls differ fail, also if their memory is not registered alike.
// - Its sums take an order that depends on an element's place, and its Min and Max drop a NaN.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>

#pragma GCC visibility push(default)
namespace stand_in {

constexpr int kGpus = 16;

struct Controls {
  /// As if the plugin had left out the waits of its own stream, or those of the program's.
  std::atomic<bool> ignores_private_waits{false};
  std::atomic<bool> ignores_program_waits{false};
  /// The communicators of this GPU report a failure of the network.
  std::atomic<int> broken_gpu{-1};
  /// On this GPU, NCCL's init and groups of calls block as they do while a rank is missing.
  std::atomic<int> unconnected_gpu{-1};
  /// As under NCCL_COMM_BLOCKING=0. Calls then reach their stream only after polling.
  std::atomic<bool> forces_nonblocking{false};
  /// As under NCCL_CUMEM_ENABLE=0: memory from ncclMemAlloc cannot be mapped again.
  std::atomic<bool> lacks_mappings{false};
  std::atomic<bool> lacks_multicast{false};
  std::atomic<std::size_t> queue_length{1024};
  std::atomic<std::size_t> largest_allocation{std::size_t{1} << 40};
  /// Only this stream, which blocks while it is set, and those that wait for it stand still.
  std::atomic<cudaStream_t> held_stream{nullptr};
  std::atomic<cudaStream_t> captured_stream{nullptr};

  std::atomic<int> moves{0};
  /// What the packing kernel has written to another address than it has read.
  std::atomic<std::size_t> copied_bytes{0};
  std::atomic<int> nccl_calls{0};
  std::atomic<int> registered_calls{0};
  std::atomic<int> registrations{0};
  std::atomic<int> blocked_calls{0};
  std::atomic<int> synchronizations{0};
  std::atomic<int> communicators{0};
  std::atomic<int> nonblocking_communicators{0};
  std::atomic<int> allocations{0};
};

Controls& controls();
/// Clears the faults and the GPUs' errors, and restarts the counts of calls.
void reset();
/// Frees memory without waiting for the GPU, as a framework's allocator reuses it.
void free_at_once(void* data);

}  // namespace stand_in

/// For tests in Python.
extern "C" long stand_in_launches();
extern "C" long stand_in_copied_bytes();
extern "C" long stand_in_registered_calls();
extern "C" long stand_in_allocations();
#pragma GCC visibility pop
