#include "gradient_memory.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <mutex>

#include <boost/unordered/unordered_flat_map.hpp>

#include "roundel/roundel.hpp"
#include "util/byte_count.hpp"

namespace roundel::python {
namespace {

/// Page ranges that a forked child must not share. The parent copies them before fork(), since it
/// may write to them right afterwards. The child replaces the shared pages with the copies.
class PrivatePages {
 public:
  static PrivatePages& instance() {
    // Never destroyed, since tensors may outlive static objects.
    static auto& pages = []() -> PrivatePages& {
      pthread_atfork([] { instance().before_fork(); }, [] { instance().in_parent(); },
                     [] { instance().in_child(); });
      return *new PrivatePages;
    }();
    return pages;
  }

  void add(void* first, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    runs_.emplace(first, bytes);
  }

  void remove(void* first) {
    const std::lock_guard lock(mutex_);
    runs_.erase(first);
  }

 private:
  void before_fork() {
    mutex_.lock();
    copied_ = 0;
    for (const auto& [first, bytes] : runs_) copied_ += bytes;
    copy_ = mmap(nullptr, copied_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy_ == MAP_FAILED) return;
    auto* next = static_cast<std::byte*>(copy_);
    for (const auto& [first, bytes] : runs_) {
      std::memcpy(next, first, bytes);
      next += bytes;
    }
  }

  void in_parent() {
    if (copy_ != MAP_FAILED) munmap(copy_, copied_);
    mutex_.unlock();
  }

  void in_child() {
    auto* next = static_cast<std::byte*>(copy_);
    for (const auto& [first, bytes] : runs_) {
      // Not mremap(), which UCX replaces with one that ignores the new address.
      constexpr int kFlags = MREMAP_MAYMOVE | MREMAP_FIXED;
      if (copy_ == MAP_FAILED || syscall(SYS_mremap, next, bytes, bytes, kFlags, first) == -1) {
        // Make the child crash if it touches this gradient, so that it cannot corrupt the parent's.
        mprotect(first, bytes, PROT_NONE);
      }
      next += bytes;
    }
    runs_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  boost::unordered_flat_map<void*, std::size_t> runs_;
  void* copy_ = MAP_FAILED;
  std::size_t copied_ = 0;
};

}  // namespace

Tensor empty_gradient(DType dtype, std::vector<std::int64_t> shape) {
  static const auto kPage = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  Tensor tensor{nullptr, dtype, std::move(shape)};
  const std::size_t bytes = detail::round_up(byte_size(tensor), kPage);
  std::size_t room = bytes + kPage;
  const Engine running = engine();
  const Tensor block = running.empty({static_cast<std::int64_t>(room)}, DType::UInt8);
  tensor.data = block.data;
  std::align(kPage, bytes, tensor.data, room);
  tensor.owner = block.owner;
  if (bytes > 0 && running.in_arena(block)) {
    PrivatePages::instance().add(tensor.data, bytes);
    tensor.owner = {tensor.data, [memory = block.owner](void* first) {
                      PrivatePages::instance().remove(first);
                    }};
  }
  return tensor;
}

}  // namespace roundel::python
