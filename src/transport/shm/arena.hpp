#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "util/process.hpp"
#include "util/shared_memory.hpp"

namespace roundel::detail {

/// Allocates tensors from memory that all ranks of the host map. Thread-safe.
///
/// Freed pages are kept, since training frees and allocates the same gradients in every step.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  explicit Arena(std::shared_ptr<SharedMemory> memory);

  /// The block keeps the arena alive. Throws an Error that says why there is no room.
  std::shared_ptr<void> allocate(std::size_t bytes);
  [[nodiscard]] bool contains(const void* data, std::size_t bytes) const;
  /// Releases the pages above the highest offset that has been in use since the last call.
  void trim();
  [[nodiscard]] std::size_t committed() const;

 private:
  std::size_t take(std::size_t bytes);
  void give_back(std::size_t offset, std::size_t bytes);

  std::shared_ptr<SharedMemory> memory_;
  ForkDetector process_;
  mutable std::mutex mutex_;
  /// The sizes of the gaps below `top_`, by offset. Gaps touch neither each other nor `top_`.
  std::map<std::size_t, std::size_t> gaps_;
  std::size_t top_ = 0;
  std::size_t recent_top_ = 0;
  std::size_t committed_ = 0;
};

/// The default size of an arena: this rank's share of the memory, within the process's limits.
std::size_t default_arena_size(int ranks_on_host);

}  // namespace roundel::detail
