#include "sparse/table/tensors.hpp"

#include <fmt/ranges.h>

namespace roundel::sparse::detail {
namespace {

void require_host_memory(const Tensor& tensor, std::string_view what) {
  if (tensor.device.type != DeviceType::Cpu) refuse("{} must be in host memory", what);
  if (tensor.data == nullptr && byte_size(tensor) > 0) refuse("{} are missing", what);
}

}  // namespace

Tensor tensor_of(std::span<const std::int64_t> values) {
  Tensor tensor = tensor_on_heap(DType::Int64, {std::ssize(values)});
  std::copy(values.begin(), values.end(), static_cast<std::int64_t*>(tensor.data));
  return tensor;
}

std::span<float> floats_in(const Tensor& tensor, std::size_t count, std::string_view what) {
  require_host_memory(tensor, what);
  if (tensor.dtype != DType::Float32 || byte_size(tensor) != count * sizeof(float)) {
    refuse("{} must be {} values of float32, not {} of shape {}", what, count,
           to_string(tensor.dtype), tensor.shape);
  }
  return elements<float>(tensor);
}

std::vector<std::int64_t> integers_in(const Tensor& tensor, std::string_view what) {
  require_host_memory(tensor, what);
  const auto copy = [](auto values) {
    return std::vector<std::int64_t>(values.begin(), values.end());
  };
  if (tensor.dtype == DType::Int64) return copy(elements<std::int64_t>(tensor));
  if (tensor.dtype == DType::Int32) return copy(elements<std::int32_t>(tensor));
  refuse("{} must be int32 or int64, not {}", what, to_string(tensor.dtype));
}

}  // namespace roundel::sparse::detail
