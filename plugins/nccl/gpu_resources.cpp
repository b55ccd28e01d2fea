#include "nccl/gpu_resources.hpp"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>

#include "nccl/kernels/kernels.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::nccl {
namespace {

using namespace std::chrono_literals;

/// How long an abort waits for the remaining jobs, since the lost rank may have done its part of
/// them.
constexpr auto kTimeToFinish = 300ms;
/// An aborted kernel can let another rank's kernel end with a wrong output. That rank must first
/// have stopped its streams, and it may learn of the failure a heartbeat later than this one.
constexpr auto kTimeForOtherRanks = 2500ms;
constexpr auto kTimeForStep = 3s;

/// Waits until `is_busy()` is false, or the time is up.
void wait_while(const std::function<bool()>& is_busy, std::chrono::milliseconds time) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  while (is_busy() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(1ms);
}

}  // namespace

GpuResources::Stream GpuResources::high_priority_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  // Other ranks wait for this stream, so it gets the highest priority. It must not wait for the
  // default stream.
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "cudaStreamCreate");
  return {stream, cudaStreamDestroy};
}

// CUDA's default pool returns its memory at each synchronization, and getting it back is slow.
GpuResources::Pool GpuResources::output_pool(int index, std::uint64_t kept_bytes) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, index};
  cudaMemPool_t created = nullptr;
  check(cudaMemPoolCreate(&created, &properties), "cudaMemPoolCreate");
  Pool pool(created, cudaMemPoolDestroy);
  check(cudaMemPoolSetAttribute(created, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "cudaMemPoolSetAttribute");
  return pool;
}

GpuResources::GpuResources(int index, std::size_t buffer_bytes)
    : index_(index),
      stream_(high_priority_stream()),
      failing_stream_(high_priority_stream()),
      buffer_bytes_(buffer_bytes),
      pending_jobs_(event_pool_, stream_.get()),
      registered_(index),
      worker_(index, stream_.get(), buffer_bytes, event_pool_, pending_jobs_, registered_) {
  // Load now, so that a GPU that the kernels were not built for fails here and not in a job.
  // Loading at the first launch would also wait for any NCCL kernel that is running.
  check(load_kernels(), "loading Roundel's kernels");
}

// NCCL lets ranks share a GPU if they claim different hosts.
roundel_token GpuResources::identity() const {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index_), "cudaGetDeviceProperties");
  roundel_token identity{};
  constexpr std::size_t kUuid = sizeof properties.uuid;
  std::memcpy(identity.bytes, &properties.uuid, kUuid);
  const char* host = std::getenv("NCCL_HOSTID");
  std::string_view(host == nullptr ? "" : host)
      .copy(identity.bytes + kUuid, sizeof identity - kUuid);
  return identity;
}

void* GpuResources::allocate(std::size_t bytes) {
  // The pool is created on first use, since some virtual GPUs have no pools, and most collectives
  // need none.
  if (const std::lock_guard lock(pool_mutex_); !output_pool_)
    output_pool_ = output_pool(index_, buffer_bytes_);
  void* data = nullptr;
  if (const cudaError_t status =
          cudaMallocFromPoolAsync(&data, bytes, output_pool_.get(), stream_.get());
      status != cudaSuccess) {
    check(status, fmt::format("allocating an output of {}", detail::format_byte_count(bytes)));
  }
  return data;
}

void GpuResources::release(void* data, void* const* stream) {
  cudaFreeAsync(data, stream == nullptr ? stream_.get() : static_cast<cudaStream_t>(*stream));
}

// Any of CUDA's calls may block on a device in trouble, or throw.
bool GpuResources::in_time(void (*step)(GpuResources&)) {
  std::packaged_task<void()> task([self = shared_from_this(), step] {
    dedicate_thread_to(self->index_);  // The step must run also if the context has failed.
    step(*self);
  });
  const std::future<void> done = task.get_future();
  std::thread thread = detail::start_without_signals("roundel-abort", std::move(task));
  const bool has_ended = done.wait_for(kTimeForStep) == std::future_status::ready;
  has_ended ? thread.join() : thread.detach();
  return has_ended;
}

void GpuResources::fail_cuda_context() {
  const bool has_failed = in_time([](GpuResources& gpu) {
    launch(FailContext{}, 1, gpu.failing_stream_.get());
    cudaStreamSynchronize(gpu.failing_stream_.get());
  });
  if (has_failed) return;
  // The assert kernel may be stuck behind a waiting stream that shares its hardware queue.
  std::fputs(
      "roundel: a collective on the GPU has failed, and the GPU cannot be stopped. This process "
      "ends, so that it does not use the unfinished output\n",
      stderr);
  std::_Exit(EXIT_FAILURE);
}

void GpuResources::abort() {
  worker_.forget_job();
  in_time([](GpuResources& gpu) {
    wait_while([&] { return gpu.pending_jobs_.retire(); }, kTimeToFinish);
  });
  // A stream that already waits for a failed job would use an aborted kernel's partial output.
  if (pending_jobs_.fail_rest()) fail_cuda_context();
  in_time([](GpuResources& gpu) {
    wait_while([&] { return cudaStreamQuery(gpu.stream_.get()) == cudaErrorNotReady; },
               kTimeForOtherRanks);
  });
  const bool is_idle = in_time([](GpuResources& gpu) {
    gpu.worker_.stop();
    cudaStreamSynchronize(gpu.stream_.get());
  });
  // The engine is about to release tensors that the remaining kernels would write to.
  if (!is_idle) fail_cuda_context();
}

}  // namespace roundel::nccl
