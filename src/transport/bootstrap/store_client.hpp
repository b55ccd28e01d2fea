#pragma once

#include "transport/bootstrap/rendezvous.hpp"
#include "transport/bootstrap/rendezvous_wait.hpp"

namespace roundel::detail {

/// Returns once all ranks have connected to the store. On rank 0 it starts the store first. Throws
/// an Error that names the ranks that did not connect in time.
StoreConnection connect_to_store(const Rendezvous& rendezvous, RendezvousTimeouts times);

}  // namespace roundel::detail
