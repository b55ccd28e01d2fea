#pragma once

#include <cstddef>

#include "kernels/kernel.hpp"

namespace roundel::detail {

/// Converts elements between the tensor's dtype and the wire format. By default it copies bytes
/// unchanged.
class Codec {
 public:
  Codec() = default;
  /// For a reduction, which treats a complex number as two real ones.
  Codec(DType dtype, Compression compression);

  [[nodiscard]] DType stored() const { return stored_; }
  [[nodiscard]] DType wire() const { return wire_; }
  [[nodiscard]] std::size_t wire_size() const { return wire_size_; }
  [[nodiscard]] std::size_t stored_size() const { return stored_size_; }
  [[nodiscard]] bool compresses() const { return casts_.narrow != nullptr; }

  void encode(const std::byte* from, std::byte* to, std::size_t elements) const {
    convert(casts_.narrow, from, to, elements);
  }
  void decode(const std::byte* from, std::byte* to, std::size_t elements) const {
    convert(casts_.widen, from, to, elements);
  }

 private:
  void convert(Cast cast, const std::byte* from, std::byte* to, std::size_t elements) const;

  DType stored_ = DType::UInt8;
  DType wire_ = DType::UInt8;
  std::size_t wire_size_ = 1;
  std::size_t stored_size_ = 1;
  Casts casts_{};
};

}  // namespace roundel::detail
