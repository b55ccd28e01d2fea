#include "engine/tensor_checks.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "kernels/codec.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

struct AddressRange {
  AddressRange(const void* data, std::size_t bytes, std::size_t tensor = 0)
      : begin(reinterpret_cast<std::uintptr_t>(data)), end(begin + bytes), tensor(tensor) {}

  std::uintptr_t begin;
  std::uintptr_t end;
  std::size_t tensor;
};

bool overlap(const AddressRange& first, const AddressRange& second) {
  return std::max(first.begin, second.begin) < std::min(first.end, second.end);
}

std::string describe(const Device& device) {
  if (device.type == DeviceType::Cpu) return "the host";
  return fmt::format("{}:{} in stream {}", to_string(device.type), device.index, device.stream);
}

}  // namespace

Device common_device(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const Device first = inputs.front().device;
  if (first.type != DeviceType::Cpu && first.type != DeviceType::Cuda) {
    refuse("no back end serves devices of DLPack's type {}: move the tensor to the host or a GPU",
           static_cast<int>(first.type));
  }
  for (const std::span<const Tensor> tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) {
      const Device& device = tensor.device;
      if (first.type == DeviceType::Cpu ? device.type == first.type : device == first) continue;
      refuse("one tensor is on {} and another on {}: an operation takes all from one place",
             describe(first), describe(device));
    }
  }
  return first;
}

std::size_t checked_size(const Tensor& tensor) {
  const std::size_t bytes = byte_size(tensor);
  if (bytes > 0 && tensor.data == nullptr) refuse("the tensor has elements, but its data is null");
  if (tensor.device.type != DeviceType::Cpu && bytes > 0) {
    const std::size_t alignment = Codec(tensor.dtype, Compression::None).stored_size();
    if (reinterpret_cast<std::uintptr_t>(tensor.data) % alignment != 0)
      refuse("on a device, {} must be aligned to {} bytes", to_string(tensor.dtype), alignment);
  }
  return bytes;
}

Bytes require_type(const Tensor& output, DType dtype, std::span<const std::int64_t> shape) {
  const Bytes bytes(static_cast<const std::byte*>(output.data), checked_size(output));
  if (output.dtype == dtype && std::ranges::equal(output.shape, shape)) return bytes;
  refuse("the result is {} [{}], but the output is {} [{}]", to_string(dtype),
         fmt::join(shape, ", "), to_string(output.dtype), fmt::join(output.shape, ", "));
}

bool overlap(Bytes first, Bytes second) {
  return overlap(AddressRange(first.data(), first.size()),
                 AddressRange(second.data(), second.size()));
}

void require_apart_or_at(Bytes whole, Bytes part, std::size_t offset) {
  if (overlap(whole, part) && part.data() != whole.data() + offset) {
    refuse("the output overlaps the input without being in the same place");
  }
}

void require_apart(const Operation& group) {
  std::vector<AddressRange> outputs;
  for (std::size_t index = 0; index < group.outputs.size(); ++index) {
    const Tensor& output = group.outputs[index];
    if (byte_size(output) > 0) outputs.emplace_back(output.data, byte_size(output), index);
  }
  std::sort(
      outputs.begin(), outputs.end(),
      [](const AddressRange& left, const AddressRange& right) { return left.begin < right.begin; });
  const auto check = [](const AddressRange& first, const AddressRange& second) {
    if (first.tensor == second.tensor || !overlap(first, second)) return;
    const auto [low, high] = std::minmax(first.tensor, second.tensor);
    refuse("tensors {} and {} of the group share memory that one of them writes", low, high);
  };
  for (std::size_t index = 1; index < outputs.size(); ++index)
    check(outputs[index - 1], outputs[index]);
  for (std::size_t index = 0; index < group.inputs.size(); ++index) {
    const AddressRange input(group.inputs[index].data, group.inputs[index].bytes, index);
    auto output =
        std::partition_point(outputs.begin(), outputs.end(),
                             [&](const AddressRange& other) { return other.end <= input.begin; });
    for (; output != outputs.end() && output->begin < input.end; ++output) check(input, *output);
  }
}

}  // namespace roundel::detail
