#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>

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

  [[nodiscard]] std::uint64_t enqueued() const { return enqueued_; }
  [[nodiscard]] std::uint64_t finished() const { return finished_; }

 private:
  struct PendingJob {
    roundel_mark* end;
    /// The stream that waited last. A batch's many operations then cost their stream only one wait.
    std::optional<unsigned long long> last_follower{};
  };

  EventPool& event_pool_;
  cudaStream_t stream_;
  std::mutex mutex_;
  std::deque<PendingJob> pending_;
  std::atomic<std::uint64_t> enqueued_{0};
  std::atomic<std::uint64_t> finished_{0};
};

}  // namespace roundel::nccl
