#pragma once

#include "transport/bootstrap/rendezvous.hpp"
#include "transport/bootstrap/rendezvous_wait.hpp"

namespace roundel::detail {

/// Returns once all ranks have joined the store, which rank 0 starts here. Throws an Error that
/// names those that have not come in time.
JoinedStore join_store(const Rendezvous& rendezvous, JoinTimes times);

}  // namespace roundel::detail
