#include "nccl/device_context.hpp"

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
constexpr auto kTimeForStep = 2s;

/// Any of CUDA's calls may block on a device in trouble.
void within_time(std::function<void()> step) {
  std::packaged_task<void()> task(std::move(step));
  const std::future<void> done = task.get_future();
  std::thread thread = detail::start_without_signals("roundel-abort", std::move(task));
  done.wait_for(kTimeForStep) == std::future_status::ready ? thread.join() : thread.detach();
}

void* fusion_buffer(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes),
        fmt::format("allocating the fusion buffer of {}", detail::format_byte_count(bytes)));
  return data;
}

}  // namespace

DeviceContext::Stream DeviceContext::high_priority_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  // Other ranks wait for this stream, so it gets the highest priority. It must not wait for the
  // default stream.
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "cudaStreamCreate");
  return {stream, cudaStreamDestroy};
}

DeviceContext::DeviceContext(int index, std::size_t buffer_bytes)
    : index_(index),
      stream_(high_priority_stream()),
      trap_stream_(high_priority_stream()),
      buffer_(fusion_buffer(buffer_bytes), cudaFree),
      pending_jobs_(event_pool_, stream_.get()),
      worker_(index, stream_.get(), {static_cast<std::byte*>(buffer_.get()), buffer_bytes},
              event_pool_, pending_jobs_) {
  // A GPU that the kernels were not built for fails here, and not in the middle of a job. And
  // loading a kernel at its first launch would wait for those of NCCL's that run.
  check(load_kernels(), "loading Roundel's kernels");
}

// NCCL lets ranks share a GPU if they claim different hosts.
roundel_token DeviceContext::identity() const {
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

void* DeviceContext::allocate(std::size_t bytes) {
  void* data = nullptr;
  if (const cudaError_t status = cudaMallocAsync(&data, bytes, stream_.get());
      status != cudaSuccess) {
    check(status, fmt::format("allocating an output of {}", detail::format_byte_count(bytes)));
  }
  return data;
}

void DeviceContext::release(void* data, void* const* stream) {
  cudaFreeAsync(data, stream == nullptr ? stream_.get() : static_cast<cudaStream_t>(*stream));
}

// Otherwise the program's streams would continue with the partial output of an aborted kernel.
void DeviceContext::trap_unless_finished() try {
  const OnGpu on_gpu(index_);
  const auto deadline = std::chrono::steady_clock::now() + kTimeToFinish;
  while (pending_jobs_.retire() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(1ms);
  if (!pending_jobs_.retire()) return;
  launch(Trap{}, 1, trap_stream_.get());
  cudaStreamSynchronize(trap_stream_.get());
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): then the context has failed already
}

void DeviceContext::abort() {
  worker_.forget_job();
  within_time([self = shared_from_this()] { self->trap_unless_finished(); });
  within_time([self = shared_from_this()] {
    self->worker_.stop();
    cudaStreamSynchronize(self->stream_.get());
  });
}

}  // namespace roundel::nccl
