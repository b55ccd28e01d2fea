#include "transport/shm/arena.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kGrowth = 2 * kMiB;

std::size_t limit_of(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

}  // namespace

Arena::Arena(std::shared_ptr<SharedMemory> memory) : memory_(std::move(memory)) {}

std::shared_ptr<void> Arena::allocate(std::size_t bytes) {
  if (process_.forked()) fail(ErrorCode::OutOfMemory, "the arena belongs to the parent process");
  const std::size_t padded = round_up(std::max<std::size_t>(bytes, 1), kAlignment);
  const std::size_t offset = take(padded);
  return {memory_->data() + offset,
          [self = shared_from_this(), offset, padded](void*) { self->give_back(offset, padded); }};
}

std::size_t Arena::take(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto gap = std::find_if(gaps_.begin(), gaps_.end(),
                                [&](const auto& entry) { return entry.second >= bytes; });
  if (gap != gaps_.end()) {
    const auto [offset, size] = *gap;
    if (size > bytes) gaps_.emplace_hint(gap, offset + bytes, size - bytes);
    gaps_.erase(gap);
    return offset;
  }

  if (bytes > memory_->size() - top_) {
    fail(ErrorCode::OutOfMemory, "{} more do not fit its {} (ROUNDEL_ARENA_SIZE)",
         format_byte_count(bytes), format_byte_count(memory_->size()));
  }
  if (top_ + bytes > committed_) {
    const std::size_t wanted = std::min(round_up(top_ + bytes, kGrowth), memory_->size());
    memory_->commit(committed_, wanted - committed_);
    committed_ = wanted;
  }
  top_ += bytes;
  recent_top_ = std::max(recent_top_, top_);
  return top_ - bytes;
}

void Arena::give_back(std::size_t offset, std::size_t bytes) {
  if (process_.forked()) return;
  const std::lock_guard lock(mutex_);
  if (const auto after = gaps_.find(offset + bytes); after != gaps_.end()) {
    bytes += after->second;
    gaps_.erase(after);
  }
  if (const auto next = gaps_.lower_bound(offset); next != gaps_.begin()) {
    if (const auto before = std::prev(next); before->first + before->second == offset) {
      offset = before->first;
      bytes += before->second;
      gaps_.erase(before);
    }
  }
  if (offset + bytes == top_) {
    top_ = offset;
  } else {
    gaps_.emplace(offset, bytes);
  }
}

bool Arena::contains(const void* data, std::size_t bytes) const {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(memory_->data());
  return offset < memory_->size() && bytes <= memory_->size() - offset;
}

void Arena::trim() {
  const std::lock_guard lock(mutex_);
  const std::size_t needed = round_up(recent_top_, kGrowth);
  if (needed < committed_) {
    memory_->release(needed, committed_ - needed);
    committed_ = needed;
  }
  recent_top_ = top_;
}

std::size_t Arena::committed() const {
  const std::lock_guard lock(mutex_);
  return committed_;
}

std::size_t default_arena_size(int ranks_on_host) {
  const auto memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  // Each rank maps every arena of its host, so together they get at most a quarter of RLIMIT_AS.
  const std::size_t share = std::min(memory, limit_of(RLIMIT_AS) / 4) / ranks_on_host;
  return std::min(share, limit_of(RLIMIT_FSIZE)) / kGrowth * kGrowth;
}

}  // namespace roundel::detail
