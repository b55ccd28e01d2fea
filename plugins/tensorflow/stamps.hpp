#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace roundel::tensorflow {

/// Gives the time at which each of `read` was last stamped, or 0, and then stamps each of `write`.
///
/// This is how an optimizer's graph learns what a tape's graph has done since its last run. The
/// time counts calls, in the whole process. Any thread may call it.
std::vector<std::int64_t> exchange_stamps(std::span<const std::int64_t> read,
                                          std::span<const std::int64_t> write);

}  // namespace roundel::tensorflow
