#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include "nccl/worker.hpp"

namespace roundel::nccl {

/// One rank's resources on its GPU, which must be the current device in every call.
/// roundel/backend.h describes the calls.
class GpuResources : public std::enable_shared_from_this<GpuResources> {
 public:
  GpuResources(int index, std::size_t buffer_bytes);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] roundel_token identity() const;
  [[nodiscard]] EventPool& event_pool() { return event_pool_; }
  [[nodiscard]] PendingJobs& pending_jobs() { return pending_jobs_; }
  [[nodiscard]] RegisteredAllocations& registered() { return registered_; }
  [[nodiscard]] Worker& worker() { return worker_; }

  void* allocate(std::size_t bytes);
  void release(void* data, void* const* stream);
  void abort();

 private:
  using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
  using Pool = std::unique_ptr<CUmemPoolHandle_st, decltype(&cudaMemPoolDestroy)>;

  static Stream high_priority_stream();
  static Pool output_pool(int index, std::uint64_t kept_bytes);
  /// Runs a step of abort() in a thread, and returns whether it has ended within a few seconds.
  bool in_time(void (*step)(GpuResources&));
  /// Stops all streams of the process, and makes its later CUDA calls fail. If that does not work,
  /// it ends the process.
  void fail_cuda_context();

  int index_;
  Stream stream_;
  Stream failing_stream_;
  std::size_t buffer_bytes_;
  std::mutex pool_mutex_;
  Pool output_pool_{nullptr, cudaMemPoolDestroy};
  EventPool event_pool_;
  PendingJobs pending_jobs_;
  RegisteredAllocations registered_;
  Worker worker_;
};

}  // namespace roundel::nccl
