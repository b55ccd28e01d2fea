#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace roundel::detail {

/// A mapping of zeroed memory that other processes of this user can map too. It has no name in any
/// file system, so it does not count against /dev/shm and ends with the last process that maps it.
class SharedMemory {
 public:
  /// What another process needs to find the memory.
  struct Address {
    std::uint64_t pid = 0;
    std::uint64_t descriptor = 0;
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
    std::uint64_t size = 0;
  };

  // These throw an Error that gives the system's reason.
  /// Takes address space only; see commit().
  static std::shared_ptr<SharedMemory> create(const char* label, std::size_t size);
  static std::shared_ptr<SharedMemory> open(const Address& address);
  /// Ordinary memory, which is shared with nobody. It has its pages from the start.
  static std::shared_ptr<SharedMemory> create_private(std::size_t size);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Address address() const;

  /// Allocates the pages of a range, or throws. Without this, running out of memory would cause
  /// SIGBUS on first access. It uses huge pages if available, which makes streaming a fifth faster.
  void commit(std::size_t offset, std::size_t bytes) const;
  /// Gives the pages of a range back to the system.
  void release(std::size_t offset, std::size_t bytes) const;

 private:
  explicit SharedMemory(int descriptor) : descriptor_(descriptor) {}
  void map(std::size_t size, int flags);
  [[nodiscard]] bool allocate(std::size_t offset, std::size_t bytes) const;

  int descriptor_;
  void* reservation_ = nullptr;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace roundel::detail
