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

inline std::uint64_t hash_of(std::string_view text, std::uint64_t seed = 0) {
  return XXH3_64bits_withSeed(text.data(), text.size(), seed);
}

}  // namespace roundel::sparse::detail
