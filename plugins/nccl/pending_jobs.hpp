#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>

#include "nccl/runtime/event_pool.hpp"

namespace roundel::nccl {

/// The jobs that are in the private stream. Any thread may call it, with the GPU current.
class PendingJobs {
 public:
  PendingJobs(EventPool& event_pool, cudaStream_t stream)
      : event_pool_(event_pool), stream_(stream) {}

  /// Call when all of the next job is in the stream.
  void add();
  /// Drops the finished jobs, and returns whether any are left.
  bool retire();
  /// Makes `stream` wait for the first `jobs`.
  void follow(cudaStream_t stream, std::uint64_t jobs);
  /// Counts the jobs that are left as failed, so that follow() refuses them. Returns whether a
  /// stream is already waiting for one.
  bool fail_rest();

  [[nodiscard]] std::uint64_t enqueued() const { return enqueued_; }
  [[nodiscard]] std::uint64_t finished() const { return finished_; }

 private:
  struct Wait {
    unsigned long long stream_id = 0;
    std::uint64_t jobs = 0;
  };

  EventPool& event_pool_;
  cudaStream_t stream_;
  std::mutex mutex_;
  /// The event at the end of each job.
  std::deque<roundel_mark*> pending_;
  /// The latest wait. It lets a stream wait once per batch, instead of once per operation.
  Wait last_wait_;
  // follow() and fail_rest() each write one of these and then read the other. So if they race, at
  // least one sees the other's write.
  std::atomic<std::uint64_t> followed_{0};
  std::atomic<bool> has_failed_{false};
  std::atomic<std::uint64_t> enqueued_{0};
  std::atomic<std::uint64_t> finished_{0};
};

}  // namespace roundel::nccl
