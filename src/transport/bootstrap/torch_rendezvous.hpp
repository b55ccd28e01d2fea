#pragma once

#include "transport/bootstrap/rendezvous.hpp"
#include "transport/bootstrap/rendezvous_wait.hpp"

namespace roundel::detail {

/// Returns once all ranks have registered in torchrun's store. Throws an Error that names the ranks
/// that did not register in time.
JoinedStore join_torch_store(const Rendezvous& rendezvous, JoinTimes times, Time peer_timeout);

}  // namespace roundel::detail
