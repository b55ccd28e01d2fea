#pragma once

#include <filesystem>

namespace roundel::detail {

/// Returns a path that a user has given, with a leading "~" expanded. Throws for a URL, which would
/// otherwise become a local folder.
std::filesystem::path local_path(const std::filesystem::path& given);

}  // namespace roundel::detail
