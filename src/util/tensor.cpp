#include "roundel/tensor.hpp"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "util/fail.hpp"

namespace roundel {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<DTypeInfo, 15> kDTypes{{{"bool", 1},
                                             {"int8", 1},
                                             {"int16", 2},
                                             {"int32", 4},
                                             {"int64", 8},
                                             {"uint8", 1},
                                             {"uint16", 2},
                                             {"uint32", 4},
                                             {"uint64", 8},
                                             {"float16", 2},
                                             {"bfloat16", 2},
                                             {"float32", 4},
                                             {"float64", 8},
                                             {"complex64", 8},
                                             {"complex128", 16}}};

DTypeInfo info(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kDTypes.size() ? kDTypes[index] : DTypeInfo{"unknown", 0};
}

}  // namespace

std::size_t size_of(DType dtype) noexcept { return info(dtype).size; }

std::string_view to_string(DType dtype) noexcept { return info(dtype).name; }

std::string_view to_string(DeviceType type) noexcept {
  switch (type) {
    case DeviceType::Cpu: return "cpu";
    case DeviceType::Cuda: return "cuda";
  }
  return "unknown";
}

std::string_view to_string(ReduceOp op) noexcept {
  switch (op) {
    case ReduceOp::Average: return "Average";
    case ReduceOp::Sum: return "Sum";
    case ReduceOp::Adasum: return "Adasum";
    case ReduceOp::Min: return "Min";
    case ReduceOp::Max: return "Max";
    case ReduceOp::Product: return "Product";
  }
  return "unknown";
}

std::string_view to_string(Compression compression) noexcept {
  switch (compression) {
    case Compression::None: return "none";
    case Compression::Float16: return "fp16";
    case Compression::BFloat16: return "bf16";
  }
  return "unknown";
}

std::size_t byte_size(const Tensor& tensor) {
  auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  if (bytes == 0) detail::refuse("{} is not a dtype", static_cast<int>(tensor.dtype));
  bool empty = false;
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0) {
      detail::refuse("shape [{}] has a negative dimension", fmt::join(tensor.shape, ", "));
    }
    empty |= extent == 0;
    // Treat a zero dimension as 1, so that the check also covers the size of one row of an empty
    // tensor.
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) {
      detail::refuse("shape [{}] is too large to address", fmt::join(tensor.shape, ", "));
    }
  }
  return empty ? 0 : static_cast<std::size_t>(bytes);
}

}  // namespace roundel
