// The placement and the initial values of rows depend on these, so they must never change.
#pragma once

#include <xxhash.h>

#include <cstdint>
#include <string_view>

namespace roundel::sparse::detail {

/// SplitMix64's finaliser.
constexpr std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// XXH3's own seed can cancel a difference between short texts, as with "t0" and 0, "t1" and 1.
inline std::uint64_t hash_of(std::string_view text, std::uint64_t seed = 0) {
  return XXH3_64bits(text.data(), text.size()) + scramble(seed);
}

}  // namespace roundel::sparse::detail
