#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "nccl/runtime/cuda.hpp"
#include "roundel/backend.h"

struct roundel_mark {  // NOLINT(readability-identifier-naming): the C header names it.
  cudaEvent_t event = nullptr;
  /// Unlike a stream handle, this id is never reused, and differs for each thread's default stream.
  unsigned long long stream_id = 0;
  /// Events are recorded in this order.
  std::uint64_t serial = 0;
};

namespace roundel::nccl {

/// A pool of events. Any thread may call it, with the GPU current.
class EventPool {
 public:
  EventPool() = default;
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;
  ~EventPool();

  roundel_mark* record(cudaStream_t stream);
  /// Makes `stream` wait for the events. Only the latest one of each source stream needs a CUDA
  /// call.
  static void await(cudaStream_t stream, std::span<roundel_mark* const> marks);
  /// Returns events to the pool. Recording one again does not affect waits that are already
  /// enqueued.
  void recycle(std::span<roundel_mark* const> marks);

 private:
  roundel_mark* take_spare();

  std::mutex mutex_;
  std::vector<std::unique_ptr<roundel_mark>> all_;
  std::vector<roundel_mark*> spare_;
  /// A separate mutex, so that a call that blocks in CUDA does not hold up recycle().
  std::mutex recording_;
  std::uint64_t recorded_ = 0;
};

/// Refuses a stream that is being captured.
unsigned long long id_of(cudaStream_t stream);

}  // namespace roundel::nccl
