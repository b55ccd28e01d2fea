#pragma once

#include <string>
#include <vector>

namespace roundel::detail {

/// Sets the variables that tell MPI which networks to use, and how. `interfaces` are the names and
/// CIDR blocks that the user has chosen, if any.
void set_network_variables(bool spans_hosts, const std::vector<std::string>& interfaces = {});

}  // namespace roundel::detail
