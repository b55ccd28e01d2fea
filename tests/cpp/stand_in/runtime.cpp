// CUDA's runtime calls, as far as the plugin, the benchmark and the tests make them.

#include <cuda.h>

#include <cstring>
#include <optional>
#include <string_view>

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "stand_in/machine.hpp"
#include "stand_in/mappings.hpp"

// NOLINTBEGIN(readability-identifier-naming,*-inconsistent-declaration-*): CUDA names these.
struct CUevent_st {
  int gpu;
  stand_in::Stream* stream = nullptr;
  std::uint64_t steps = 0;
  int queries = 0;
};

namespace stand_in {
namespace {

constexpr int kHighestPriority = -5;

/// A context is its GPU's number plus one.
thread_local std::uintptr_t context = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

Machine& machine() { return Machine::get(); }

cudaError_t locked(auto&& body) {
  std::unique_lock lock(machine().mutex);
  if (const cudaError_t error = machine().errors[current_gpu()]) return error;
  return body(lock);
}

/// `body` may add steps to the stream, which must be the current GPU's.
cudaError_t in_stream(cudaStream_t handle, auto&& body) {
  return locked([&](auto&) {
    Stream& stream = machine().stream_of(handle, current_gpu());
    return stream.gpu == current_gpu() ? body(stream) : cudaErrorInvalidResourceHandle;
  });
}

/// The same for a call that takes a place in the stream's queue.
cudaError_t in_queue(cudaStream_t handle, auto&& body) {
  {
    std::unique_lock lock(machine().mutex);
    machine().wait_for_room(machine().stream_of(handle, current_gpu()), lock);
  }
  return in_stream(handle, body);
}

cudaError_t allocate(void** data, std::size_t bytes, Stream* stream) {
  *data = machine().allocate(stream, current_gpu(), bytes);
  return *data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

CUresult get_context(CUcontext* result) {
  *result = reinterpret_cast<CUcontext>(context);  // NOLINT(*-int-to-ptr)
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext next) {
  context = reinterpret_cast<std::uintptr_t>(next);
  return CUDA_SUCCESS;
}

}  // namespace

int current_gpu() { return context == 0 ? 0 : static_cast<int>(context - 1); }

cudaError_t enqueue(cudaStream_t handle, std::function<void(int gpu)> work) {
  return in_queue(handle, [&](Stream& stream) {
    stream.steps.emplace_back([work = std::move(work), gpu = stream.gpu] {
      work(gpu);
      return true;
    });
    return cudaSuccess;
  });
}

}  // namespace stand_in

using namespace stand_in;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorAssert: return "device-side assert triggered";
    default: return "another error";
  }
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  const std::string_view name = symbol;
  *function = mapping_function(name);
  if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(get_context);
  if (name == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(set_context);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= kGpus) return cudaErrorInvalidDevice;
  context = gpu + 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  properties->uuid.bytes[0] = static_cast<char>(gpu);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = kHighestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned /*flags*/, int priority) {
  return locked([&](auto&) {
    Stream& stream = machine().create_stream(current_gpu());
    stream.is_private = priority == kHighestPriority;
    *handle = reinterpret_cast<cudaStream_t>(&stream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  const std::lock_guard lock(machine().mutex);
  Stream& stream = machine().stream_of(handle, 0);
  machine().demand(stream, stream.issued());
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long* id) {
  return in_stream(handle, [&](const Stream& stream) {
    *id = stream.id;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  const bool captured = handle != nullptr && handle == controls().captured_stream;
  *status = captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  ++controls().synchronizations;
  std::unique_lock lock(machine().mutex);
  Stream& stream = machine().stream_of(handle, current_gpu());
  machine().synchronize(stream, lock);
  return machine().errors[stream.gpu];
}

cudaError_t cudaDeviceSynchronize() {
  ++controls().synchronizations;
  std::unique_lock lock(machine().mutex);
  machine().synchronize(current_gpu(), lock);
  return machine().errors[current_gpu()];
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return in_stream(handle, [&](Stream& stream) {
    return machine().demand(stream, stream.issued()) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{current_gpu()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return in_stream(handle, [&](Stream& stream) {
    if (event->gpu != stream.gpu) return cudaErrorInvalidResourceHandle;
    *event = {stream.gpu, &stream, stream.issued()};
    return cudaSuccess;
  });
}

// An event that is polled repeatedly completes in the end.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return locked([&](auto&) {
    if (event->stream == nullptr || event->stream->done >= event->steps) return cudaSuccess;
    if (++event->queries > 1) machine().demand(*event->stream, event->steps);
    return cudaErrorNotReady;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  return in_queue(handle, [&](Stream& stream) {
    const bool ignored =
        stream.is_private ? controls().ignores_private_waits : controls().ignores_program_waits;
    if (ignored || event->stream == nullptr) return cudaSuccess;
    stream.steps.emplace_back([source = event->stream, steps = event->steps] {
      return machine().demand(*source, steps);
    });
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  if (controls().captured_stream != nullptr && capture_mode != cudaStreamCaptureModeRelaxed)
    return cudaErrorStreamCaptureUnsupported;
  return locked([&](auto&) { return allocate(data, bytes, nullptr); });
}

cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t handle) {
  return in_stream(handle, [&](Stream& stream) {
    stream.steps.emplace_back([] { return true; });
    return allocate(data, bytes, &stream);
  });
}

// A pool keeps nothing here, so that every use after a free shows.
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = reinterpret_cast<cudaMemPool_t>(&machine());
  return properties->location.id == current_gpu() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*name*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t /*pool*/) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t handle) {
  return cudaMallocAsync(data, bytes, handle);
}

cudaError_t cudaFree(void* data) {
  ++controls().synchronizations;
  std::unique_lock lock(machine().mutex);
  machine().synchronize(current_gpu(), lock);
  machine().free(data);
  return cudaSuccess;
}

// As early as the stream allows.
cudaError_t cudaFreeAsync(void* data, cudaStream_t handle) {
  const std::lock_guard lock(machine().mutex);
  Stream& stream = machine().stream_of(handle, current_gpu());
  if (stream.steps.empty()) {
    machine().free(data);
    return cudaSuccess;
  }
  stream.steps.emplace_back([data] {
    machine().free(data);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=](int gpu) {
    if (bytes > 0 && machine().may_touch(gpu, data, bytes)) std::memset(data, value, bytes);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  // The source on the host is free on return.
  std::optional<std::string> staged;
  if (kind == cudaMemcpyHostToDevice) staged.emplace(static_cast<const char*>(from), bytes);
  return enqueue(stream, [=, staged = std::move(staged)](int gpu) {
    if (!staged && !machine().may_touch(gpu, from, bytes)) return;
    if (kind != cudaMemcpyDeviceToHost && !machine().may_touch(gpu, to, bytes)) return;
    std::memcpy(to, staged ? staged->data() : from, bytes);
  });
}
// NOLINTEND(readability-identifier-naming,*-inconsistent-declaration-*)
