#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

namespace roundel::sparse::detail {

/// Memory that grows without being copied, and takes pages only as they are written.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Mapping();

  /// The memory may move to another address.
  void reserve(std::size_t bytes) {
    if (bytes > bytes_) grow(bytes);
  }
  template <class T>
  [[nodiscard]] T* as() const {
    static_assert(std::is_trivially_copyable_v<T>);
    return static_cast<T*>(data_);
  }

 private:
  void grow(std::size_t bytes);
  void swap(Mapping& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace roundel::sparse::detail
