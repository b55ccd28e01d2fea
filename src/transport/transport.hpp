#pragma once

#include "transport/bootstrap/bootstrap.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// What a Runtime owns to reach the other ranks. Each part of the engine gets only the half that
/// it uses.
class Transport : public Bootstrap, public Network {};

}  // namespace roundel::detail
