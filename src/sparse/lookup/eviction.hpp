#pragma once

#include "sparse/lookup/command_exchange.hpp"

namespace roundel::sparse::detail {

/// All ranks call it after a step. Which keys are evicted does not depend on the placement.
void evict(const CommandExchange& commands, TableState& table);

}  // namespace roundel::sparse::detail
