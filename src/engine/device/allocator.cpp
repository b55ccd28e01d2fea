#include "engine/device/allocator.hpp"

#include <utility>

#include "roundel/roundel.h"
#include "util/byte_count.hpp"
#include "util/c_tensor.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::detail {

Tensor allocate_from_caller(Tensor tensor) {
  const roundel_allocator allocator = *tensor.device.allocator;
  const std::size_t bytes = byte_size(tensor);
  roundel_tensor wanted = to_c(tensor);
  wanted.data = nullptr;
  void* const handle = allocator.allocate(allocator.context, &wanted, bytes, &tensor.device.stream);
  if (handle == nullptr) {
    fail(ErrorCode::OutOfMemory, "GPU {} has no memory for an output of {}", tensor.device.index,
         format_byte_count(bytes));
  }
  tensor.data = wanted.data;
  tensor.owner = {handle, [allocator](void* held) { allocator.release(allocator.context, held); }};
  return tensor;
}

std::vector<std::future<std::vector<Tensor>>> allocate_in_background(
    std::function<void()> prepare_thread, std::vector<std::vector<Tensor>> operations) {
  std::vector<std::packaged_task<std::vector<Tensor>()>> tasks;
  std::vector<std::future<std::vector<Tensor>>> results;
  for (std::vector<Tensor>& outputs : operations) {
    tasks.emplace_back([wanted = std::move(outputs)] {
      std::vector<Tensor> allocated;
      allocated.reserve(wanted.size());
      for (const Tensor& tensor : wanted) allocated.push_back(allocate_from_caller(tensor));
      return allocated;
    });
    results.push_back(tasks.back().get_future());
  }
  auto body = [prepare = std::move(prepare_thread), tasks = std::move(tasks)]() mutable {
    // `prepare` owns the device context. Drop it first, so this thread never closes the GPU.
    std::exchange(prepare, nullptr)();
    for (auto& task : tasks) task();
  };
  start_without_signals("roundel-alloc", std::move(body)).detach();
  return results;
}

}  // namespace roundel::detail
