#pragma once

#include <random>
#include <string>

#include <fmt/format.h>

namespace roundel::detail {

/// Returns 32 random hex digits that cannot be guessed.
inline std::string random_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

}  // namespace roundel::detail
