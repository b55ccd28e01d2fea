#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "roundel/export.h"

struct roundel_allocator;  // NOLINT(readability-identifier-naming): roundel.h defines it.

namespace roundel {

enum class DType : std::uint8_t {
  Bool = 0,  ///< One byte, 0 or 1.
  Int8 = 1,
  Int16 = 2,
  Int32 = 3,
  Int64 = 4,
  UInt8 = 5,
  UInt16 = 6,
  UInt32 = 7,
  UInt64 = 8,
  Float16 = 9,
  BFloat16 = 10,
  Float32 = 11,
  Float64 = 12,
  Complex64 = 13,
  Complex128 = 14,
};

/// The values are Horovod's.
enum class ReduceOp : std::uint8_t { Average, Sum, Adasum, Min, Max, Product };

/// The form in which float32 and float64 travel during a reduction. Other dtypes ignore it.
enum class Compression : std::uint8_t { None, Float16, BFloat16 };

/// The values are DLPack's. Operations refuse a device that no back end serves.
enum class DeviceType : std::int32_t { Cpu = 1, Cuda = 2 };

struct Device {
  DeviceType type = DeviceType::Cpu;
  std::int32_t index = 0;
  /// The `cudaStream_t` in whose order the tensor is written and read; null is the default stream.
  void* stream = nullptr;
  /// Makes the outputs on a GPU that are not given, and its handle is their `owner`. If it is null,
  /// they come from a pool of the engine's.
  const roundel_allocator* allocator = nullptr;

  bool operator==(const Device&) const = default;
};

/// A view of contiguous, row-major elements. An empty shape is a scalar.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::Float32;
  std::vector<std::int64_t> shape{};
  Device device{};
  /// Optional. An operation holds it for as long as it may touch `data`.
  std::shared_ptr<void> owner{};
};

/// @return The bytes in one element, or 0 for a value that is no DType.
ROUNDEL_API std::size_t size_of(DType dtype) noexcept;

/// @return The bytes in all of the tensor's elements.
/// @throws Error InvalidArgument if the dtype is unknown, a dimension is negative or the size
///   overflows.
ROUNDEL_API std::size_t byte_size(const Tensor& tensor);

/// These return the name that messages use, such as "float32".
ROUNDEL_API std::string_view to_string(DType dtype) noexcept;
ROUNDEL_API std::string_view to_string(DeviceType type) noexcept;
ROUNDEL_API std::string_view to_string(ReduceOp op) noexcept;
ROUNDEL_API std::string_view to_string(Compression compression) noexcept;

}  // namespace roundel
