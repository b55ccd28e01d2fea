#include "resource_handle.hpp"

#include <map>
#include <mutex>

namespace roundel::tensorflow {
namespace {

struct ResourceTable {
  std::mutex mutex;
  std::int64_t issued = 0;
  std::map<std::int64_t, std::any> objects;
};

// Never destroyed, since TensorFlow drops tensors until the process ends.
ResourceTable& resource_table() {
  static auto& instance = *new ResourceTable;
  return instance;
}

void forget(std::int64_t number) {
  std::unique_lock lock(resource_table().mutex);
  const auto entry = resource_table().objects.extract(number);
  lock.unlock();  // The object's destructor may drop other resource handles.
}

/// The tensor's memory. With less alignment, TensorFlow would copy it and free the original.
struct alignas(64) ResourceHandle {
  std::int64_t number = 0;
  ~ResourceHandle() { forget(number); }
};

}  // namespace

TensorRef make_resource_handle(std::any object) {
  const auto label = std::make_shared<ResourceHandle>();
  {
    const std::lock_guard lock(resource_table().mutex);
    label->number = ++resource_table().issued;
    resource_table().objects.emplace(label->number, std::move(object));
  }
  return TensorRef::sharing({&label->number, nullptr, 0, ROUNDEL_INT64, ROUNDEL_CPU, 0}, label);
}

std::any object_of(const TensorRef& handle) {
  const std::span<const std::int64_t> number = handle.elements<std::int64_t>();
  const std::lock_guard lock(resource_table().mutex);
  const auto entry = resource_table().objects.find(number.empty() ? 0 : number.front());
  if (entry == resource_table().objects.end()) {
    throw Failure(Code::InvalidArgument, "this op needs the very tensor that an earlier one gave");
  }
  return entry->second;
}

}  // namespace roundel::tensorflow
