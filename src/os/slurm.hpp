// Expands the compressed lists in Slurm's variables. A malformed list throws an Error.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace roundel::detail {

/// Turns "n[08-10,12],gpu" into n08, n09, n10, n12 and gpu. A name may have several brackets. The
/// result has 1 to 65,536 names.
std::vector<std::string> expand_slurm_hosts(std::string_view list);

/// Turns "4(x2),3" into 4, 4 and 3. The result has 1 to 65,536 numbers.
std::vector<int> expand_slurm_counts(std::string_view list);

}  // namespace roundel::detail
