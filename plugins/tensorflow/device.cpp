#include "device.hpp"

#include "allocator.hpp"
#include "common/cuda_driver.hpp"

namespace roundel::tensorflow {
namespace {

/// Stands for TensorFlow's EigenGpuStreamDevice. Only its vtable pointer is read, to check its
/// type.
struct EigenStream {
  const void* const* virtual_table;
};

/// The start of Eigen::GpuDevice.
struct EigenDevice {
  const EigenStream* stream;
};

/// The C API gives a stream only for pluggable devices. These are the functions behind
/// `context->eigen_device<GpuDevice>().stream()`, by which TensorFlow's own kernels get theirs.
struct StreamApi {
  const EigenDevice* (*eigen_device)(Context*) =
      Symbol("_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen9GpuDeviceEEERKT_v");
  void* const* (*stream)(const EigenStream*) =
      Symbol("_ZNK10tensorflow20EigenGpuStreamDevice6streamEv");
  const void* const* virtual_table = Symbol("_ZTVN10tensorflow20EigenGpuStreamDeviceE");
};

/// A vtable starts with two entries, an offset and the type. An object's pointer skips them.
constexpr int kTableHeader = 2;

const StreamApi& stream_api() {
  static const StreamApi instance;
  return instance;
}

}  // namespace

bool has_gpu_streams() {
  try {
    stream_api();
    return true;
  } catch (const Failure&) {
    return false;
  }
}

KernelDevice gpu_of(Context* context) {
  const std::int32_t index = plugin::cuda::current_device();
  const EigenDevice* const device = stream_api().eigen_device(context);
  if (device == nullptr || device->stream == nullptr ||
      device->stream->virtual_table != stream_api().virtual_table + kTableHeader) {
    throw Failure(Code::Unknown, "Roundel does not know where this TensorFlow keeps its stream");
  }
  return {ROUNDEL_CUDA, index, *stream_api().stream(device->stream),
          plugin::cuda::current_context(), allocator_of(context)};
}

}  // namespace roundel::tensorflow
