#pragma once

#include "transport/bootstrap/rendezvous.hpp"
#include "transport/bootstrap/rendezvous_wait.hpp"

namespace roundel::detail {

/// Returns once all ranks have come to torchrun's store. Throws an Error that names those that have
/// not come in time.
JoinedStore join_torch_store(const Rendezvous& rendezvous, JoinTimes times, Time peer_timeout);

}  // namespace roundel::detail
