#pragma once

#include "transport/bootstrap/bootstrap.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// A Runtime's connection to the other ranks. Each part of the engine gets only the interface that
/// it uses.
class Transport : public Bootstrap, public Network {};

}  // namespace roundel::detail
