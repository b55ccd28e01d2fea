#include "resource_handle.hpp"

#include <map>
#include <mutex>

namespace roundel::tensorflow {
namespace {

struct Shelf {
  std::mutex mutex;
  std::int64_t issued = 0;
  std::map<std::int64_t, std::any> objects;
};

// Never destroyed, since TensorFlow drops tensors until the process ends.
Shelf& shelf() {
  static auto& instance = *new Shelf;
  return instance;
}

void forget(std::int64_t number) {
  std::unique_lock lock(shelf().mutex);
  const auto entry = shelf().objects.extract(number);
  lock.unlock();  // The object's destructor may drop other keepsakes.
}

/// TensorFlow would copy memory that is less aligned, and drop it at once.
struct alignas(64) Label {
  std::int64_t number = 0;
  ~Label() { forget(number); }
};

}  // namespace

Reference keepsake_of(std::any object) {
  const auto label = std::make_shared<Label>();
  {
    const std::lock_guard lock(shelf().mutex);
    label->number = ++shelf().issued;
    shelf().objects.emplace(label->number, std::move(object));
  }
  return Reference::sharing({&label->number, nullptr, 0, ROUNDEL_INT64, ROUNDEL_CPU, 0}, label);
}

std::any object_of(const Reference& keepsake) {
  const std::span<const std::int64_t> number = keepsake.elements<std::int64_t>();
  const std::lock_guard lock(shelf().mutex);
  const auto entry = shelf().objects.find(number.empty() ? 0 : number.front());
  if (entry == shelf().objects.end()) {
    throw Failure(Code::InvalidArgument, "this op needs the very tensor that an earlier one gave");
  }
  return entry->second;
}

}  // namespace roundel::tensorflow
