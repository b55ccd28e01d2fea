#pragma once

#include <string>

#include "launcher/cli/env_flags.hpp"

namespace roundel::launcher {

/// Reads horovodrun's YAML. Throws an Error that gives the line.
Settings read_config_file(const std::string& path);

}  // namespace roundel::launcher
