#pragma once

#include <filesystem>
#include <optional>

namespace roundel::detail {

/// How many cores' worth of time this process may use: the least quota of its cgroups, v1 or v2,
/// and of their parents. Returns nothing if there is no quota. `root` holds /proc and /sys.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace roundel::detail
