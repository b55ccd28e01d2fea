#pragma once

#include "sparse/lookup/command_exchange.hpp"

namespace roundel::sparse::detail {

/// All ranks call it after a step. The same keys go, wherever they lie.
void evict(const CommandExchange& commands, TableState& table);

}  // namespace roundel::sparse::detail
