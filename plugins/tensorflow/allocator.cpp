// The C API allocates only during a kernel's call, but an allgather learns its length later. So
// this calls the exported functions of TensorFlow's BFCAllocator.

#include "allocator.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

namespace roundel::tensorflow {
namespace {

struct Allocator;
using Allocate = void*(Allocator*, std::size_t alignment, std::size_t bytes);

/// A C++ object with virtual functions.
struct Allocator {
  Allocate* const* virtual_table;
};

/// AllocateRaw follows the two destructors and Name.
constexpr int kAllocateIndex = 3;
constexpr std::size_t kAlignment = 64;

struct AllocatorApi {
  /// AllocatorAttributes is two 32-bit integers. Zeros mean the device's memory.
  Allocator* (*get)(Context*, std::uint64_t attributes) =
      Symbol("_ZN10tensorflow15OpKernelContext13get_allocatorEN3tsl19AllocatorAttributesE");
  Allocate* allocate = Symbol("_ZN3tsl12BFCAllocator11AllocateRawEmm");
  void (*deallocate)(Allocator*, void*) = Symbol("_ZN3tsl12BFCAllocator13DeallocateRawEPv");
};

const std::optional<AllocatorApi>& allocator_api() {
  static const auto instance = []() -> std::optional<AllocatorApi> {
    try {
      return AllocatorApi{};
    } catch (const Failure&) {
      return std::nullopt;
    }
  }();
  return instance;
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): allocator_of() has checked it.
void* allocate(void* context, roundel_tensor* tensor, std::uint64_t bytes, void** /*stream*/) {
  // For 0 bytes TensorFlow returns null, which the engine would read as out of memory.
  tensor->data = allocator_api()->allocate(static_cast<Allocator*>(context), kAlignment,
                                           std::max<std::size_t>(bytes, 1));
  return tensor->data;
}

void release(void* context, void* handle) {
  allocator_api()->deallocate(static_cast<Allocator*>(context), handle);
}
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace

const roundel_allocator* allocator_of(Context* context) {
  const std::optional<AllocatorApi>& calls = allocator_api();
  if (!calls) return nullptr;
  Allocator* const allocator = calls->get(context, 0);
  if (allocator->virtual_table[kAllocateIndex] != calls->allocate) return nullptr;
  static std::mutex mutex;
  static auto& known = *new std::map<Allocator*, roundel_allocator>;
  const std::lock_guard lock(mutex);
  return &known.try_emplace(allocator, roundel_allocator{allocator, allocate, release})
              .first->second;
}

}  // namespace roundel::tensorflow
