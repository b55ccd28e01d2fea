// The C interface that the engine loads.

#include "nccl/gpu_resources.hpp"
#include "util/c_status.hpp"

struct roundel_card {  // NOLINT(readability-identifier-naming): the C header names it.
  std::shared_ptr<roundel::nccl::GpuResources> gpu;
};

namespace roundel::nccl {
namespace {

using detail::guarded;
using detail::last_error;

roundel_status on(roundel_card* handle, auto&& body) noexcept {
  return guarded([&] {
    const OnGpu on_gpu(handle->gpu->index());
    body(*handle->gpu);
  });
}

roundel_status open(std::int32_t index, std::uint64_t buffer_bytes, roundel_card** handle,
                    roundel_token* identity) {
  return guarded([&] {
    const OnGpu on_gpu(index);
    Library::get();
    auto gpu = std::make_shared<GpuResources>(index, buffer_bytes);
    *identity = gpu->identity();
    *handle = new roundel_card{std::move(gpu)};
  });
}

void close(roundel_card* handle) {
  const std::unique_ptr<roundel_card> owner(handle);
  on(handle, [&](GpuResources&) { handle->gpu.reset(); });
}

roundel_status mark(roundel_card* handle, void* stream, roundel_mark** result) {
  return on(handle, [&](GpuResources& gpu) {
    *result = gpu.event_pool().record(static_cast<cudaStream_t>(stream));
  });
}

void drop_mark(roundel_card* handle, roundel_mark* mark) {
  handle->gpu->event_pool().recycle({&mark, 1});
}

roundel_status follow(roundel_card* handle, void* stream, std::uint64_t jobs) {
  return on(handle, [&](GpuResources& gpu) {
    gpu.pending_jobs().follow(static_cast<cudaStream_t>(stream), jobs);
  });
}

roundel_status allocate(roundel_card* handle, std::uint64_t bytes, void** data) {
  return on(handle, [&](GpuResources& gpu) { *data = gpu.allocate(bytes); });
}

void release(roundel_card* handle, void* data, void* const* stream) {
  on(handle, [&](GpuResources& gpu) { gpu.release(data, stream); });
}

roundel_status start(roundel_card* handle, const roundel_job* job) {
  return guarded([&] { handle->gpu->worker().start(*job); });
}

roundel_status poll(roundel_card* handle, std::uint64_t* enqueued, std::uint64_t* finished) {
  *finished = handle->gpu->pending_jobs().finished();
  *enqueued = handle->gpu->pending_jobs().enqueued();
  return guarded([&] { handle->gpu->worker().check_health(); });
}

void abort(roundel_card* handle) {
  guarded([&] { handle->gpu->abort(); });
}

roundel_status allocate_registered(roundel_card* handle, std::uint64_t bytes, void** data) {
  return on(handle, [&](GpuResources& gpu) { *data = gpu.registered().allocate(bytes); });
}

void release_registered(roundel_card* handle, void* data) {
  on(handle, [&](GpuResources& gpu) { gpu.registered().release(data); });
}

roundel_status prepare_thread(roundel_card* handle) {
  return guarded([&] { check(dedicate_thread_to(handle->gpu->index()), "cudaSetDevice"); });
}

constexpr roundel_backend kBackend{sizeof(roundel_backend),
                                   [] { return last_error.c_str(); },
                                   open,
                                   close,
                                   mark,
                                   drop_mark,
                                   follow,
                                   allocate,
                                   release,
                                   start,
                                   poll,
                                   abort,
                                   allocate_registered,
                                   release_registered,
                                   prepare_thread};

}  // namespace
}  // namespace roundel::nccl

const roundel_backend* roundel_backend_for(int32_t version) {
  return version == ROUNDEL_BACKEND_VERSION ? &roundel::nccl::kBackend : nullptr;
}
