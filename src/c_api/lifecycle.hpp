#pragma once

#include <optional>

#include "roundel/roundel.hpp"
#include "transport/bootstrap/rendezvous.hpp"

namespace roundel::detail {

/// roundel::init(), for a program that has its own way to reach the other ranks.
ROUNDEL_API Engine init(const InitOptions& options, const std::optional<Rendezvous>& offered);

}  // namespace roundel::detail
