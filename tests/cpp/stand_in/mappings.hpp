#pragma once

#include <string_view>

namespace stand_in {

/// Returns the driver's function of this name for mapping memory, or null.
void* mapping_function(std::string_view name);

}  // namespace stand_in
