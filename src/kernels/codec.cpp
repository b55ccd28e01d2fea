#include "kernels/codec.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/float_mode.hpp"
#include "kernels/processor.hpp"
#include "kernels/reducer.hpp"
#include "util/byte_count.hpp"

namespace roundel::detail {
namespace {

/// Beyond 2 KiB memcpy uses the string instruction. AMD's is several times slower between places
/// that are not aligned alike, such as a staging buffer and a large block from malloc.
void copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  const bool aligned_alike =
      (reinterpret_cast<std::uintptr_t>(from) ^ reinterpret_cast<std::uintptr_t>(to)) % 32 == 0;
  const std::size_t step = !aligned_alike && runs_on_amd() ? 2 * kKiB : bytes;
  for (std::size_t at = 0; at < bytes; at += step)
    std::memcpy(to + at, from + at, std::min(step, bytes - at));
}

}  // namespace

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
  if (cast == nullptr) return copy(from, to, elements * wire_size_);
  const StandardFloatMode mode;
  cast(from, to, elements);
}

}  // namespace roundel::detail
