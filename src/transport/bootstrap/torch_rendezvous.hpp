#pragma once

#include "transport/bootstrap/rendezvous.hpp"
#include "transport/bootstrap/rendezvous_wait.hpp"

namespace roundel::detail {

/// Returns once all ranks have registered in torchrun's store. Throws an Error that names the ranks
/// that did not register in time.
StoreConnection connect_to_torch_store(const Rendezvous& rendezvous, RendezvousTimeouts times,
                                       Time peer_timeout);

}  // namespace roundel::detail
