#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace roundel::detail {

/// The folders in /proc of this process's parent, its grandparent and so on, as far as they show.
std::vector<std::filesystem::path> ancestors();

/// Whether the process of that folder got `entry`, a NAME=value, in its environment.
bool was_started_with(const std::filesystem::path& process, const std::string& entry);

}  // namespace roundel::detail
