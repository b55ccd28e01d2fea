#pragma once

#include <string>

#include "roundel/backend.h"

namespace roundel::detail {

/// Loads the CUDA back end from the path `chosen`, or from this library's folder if that is empty.
/// It is never unloaded. Functions that its version lacks are null.
roundel_backend load_plugin(const std::string& chosen);

}  // namespace roundel::detail
