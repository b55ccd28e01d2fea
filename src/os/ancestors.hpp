#pragma once

#include <filesystem>
#include <vector>

namespace roundel::detail {

/// The folders in /proc of this process's parent, its grandparent and so on, as far as they show.
std::vector<std::filesystem::path> ancestors();

}  // namespace roundel::detail
