#include "kernels/codec.hpp"

#include "kernels/copy.hpp"
#include "kernels/float_mode.hpp"
#include "kernels/reducer.hpp"

namespace roundel::detail {

Codec::Codec(DType dtype, Compression compression) : wire_(dtype) {
  if (dtype == DType::Complex64) wire_ = DType::Float32;
  if (dtype == DType::Complex128) wire_ = DType::Float64;
  stored_ = wire_;
  stored_size_ = size_of(stored_);
  if (compression != Compression::None && (dtype == DType::Float32 || dtype == DType::Float64)) {
    wire_ = compression == Compression::Float16 ? DType::Float16 : DType::BFloat16;
    casts_ = instruction_sets().back().casts(dtype, wire_);
  }
  wire_size_ = size_of(wire_);
}

void Codec::convert(Cast cast, const std::byte* from, std::byte* to, std::size_t elements) const {
  if (cast == nullptr) return cached_copy(to, from, elements * wire_size_);
  const StandardFloatMode mode;
  cast(from, to, elements);
}

}  // namespace roundel::detail
