#include "util/heap.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kSmallestKept = kMiB;

/// The large block that was freed last, with its size in its first bytes. malloc often returns such
/// a block's pages to the system, and each training step would then fault them in again.
std::atomic<std::size_t*> spare{nullptr};
std::atomic<bool> spare_is_new{false};

void* allocate(std::size_t bytes, std::size_t alignment = kAlignment) {
  void* data = std::aligned_alloc(alignment, round_up(std::max<std::size_t>(bytes, 1), alignment));
  if (data == nullptr) fail(ErrorCode::OutOfMemory, "cannot allocate {}", format_byte_count(bytes));
  return data;
}

/// Huge pages take a fraction of the time to fault in.
void* allocate_large(std::size_t bytes) {
  if (bytes < 2 * kHugePage) return allocate(bytes);
  void* const data = allocate(bytes, kHugePage);
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return data;
}

std::shared_ptr<void> kept_when_freed(void* data, std::size_t capacity) {
  return {data, [capacity](void* block) {
            std::free(spare.exchange(new (block) std::size_t(capacity)));
            spare_is_new = true;
          }};
}

}  // namespace

std::shared_ptr<void> allocate_on_heap(std::size_t bytes, std::size_t largest_kept) {
  if (bytes < kSmallestKept || bytes > largest_kept) return {allocate_large(bytes), std::free};
  std::size_t* const block = spare.exchange(nullptr);
  if (block != nullptr && bytes <= *block && *block <= 2 * bytes)
    return kept_when_freed(block, *block);
  std::free(block);
  // Sizes vary a little from step to step.
  const std::size_t capacity = bytes + bytes / 8;
  return kept_when_freed(allocate_large(capacity), capacity);
}

void trim_heap() {
  if (!spare_is_new.exchange(false)) std::free(spare.exchange(nullptr));
}

Tensor tensor_on_heap(DType dtype, std::vector<std::int64_t> shape, std::size_t largest_kept) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  tensor.owner = allocate_on_heap(byte_size(tensor), largest_kept);
  tensor.data = tensor.owner.get();
  return tensor;
}

}  // namespace roundel::detail
