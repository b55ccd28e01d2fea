#include "engine/device/allocator.hpp"

#include "roundel/roundel.h"
#include "util/byte_count.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::detail {

Tensor allocate_from_caller(Tensor tensor) {
  const roundel_allocator allocator = *tensor.device.allocator;
  const std::size_t bytes = byte_size(tensor);
  roundel_tensor wanted{nullptr,
                        tensor.shape.data(),
                        static_cast<std::int32_t>(tensor.shape.size()),
                        static_cast<std::int32_t>(tensor.dtype),
                        static_cast<std::int32_t>(tensor.device.type),
                        tensor.device.index};
  void* const handle = allocator.allocate(allocator.context, &wanted, bytes, &tensor.device.stream);
  if (handle == nullptr) {
    fail(ErrorCode::OutOfMemory, "GPU {} has no memory for an output of {}", tensor.device.index,
         format_byte_count(bytes));
  }
  tensor.data = wanted.data;
  tensor.owner = {handle, [allocator](void* held) { allocator.release(allocator.context, held); }};
  return tensor;
}

std::future<std::vector<Tensor>> allocate_in_background(std::vector<Tensor> tensors) {
  std::packaged_task<std::vector<Tensor>()> task([tensors = std::move(tensors)] {
    std::vector<Tensor> allocated;
    allocated.reserve(tensors.size());
    for (const Tensor& tensor : tensors) allocated.push_back(allocate_from_caller(tensor));
    return allocated;
  });
  std::future<std::vector<Tensor>> result = task.get_future();
  start_without_signals("roundel-alloc", std::move(task)).detach();
  return result;
}

}  // namespace roundel::detail
