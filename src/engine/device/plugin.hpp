#pragma once

#include <string>

#include "roundel/backend.h"

namespace roundel::detail {

/// Loads the back end for CUDA from that path, or if it is empty from beside this library. It stays
/// loaded.
const roundel_backend& load_plugin(const std::string& chosen);

}  // namespace roundel::detail
