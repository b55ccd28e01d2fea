#pragma once

#include <cstdint>

#include "bench/calls.hpp"
#include "bench/collective.hpp"

namespace roundel::bench {

/// Runs `call` on known inputs, and counts this rank's outputs that differ from locally computed
/// values. All ranks call it together.
std::int64_t count_wrong_elements(const Problem& problem, int rank, Compression compression,
                                  const Buffers& buffers, const Call& call);

/// Makes the first rank late for one barrier, and the last for another. Counts the ranks that left
/// before this one had come. All ranks call it together.
std::int64_t count_early_leavers(int rank, int ranks, const Call& barrier);

}  // namespace roundel::bench
