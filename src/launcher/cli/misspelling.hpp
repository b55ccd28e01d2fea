#pragma once

namespace roundel::launcher {

/// Warns of each variable whose name is nearly a setting's. Others with the same prefix are left
/// alone, since scripts have their own.
void warn_of_misspelt_settings();

}  // namespace roundel::launcher
