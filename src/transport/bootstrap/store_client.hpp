#pragma once

#include "os/socket.hpp"
#include "transport/bootstrap/rendezvous.hpp"
#include "transport/bootstrap/store_server.hpp"

namespace roundel::detail {

struct JoinedStore {
  Connection connection;
  /// The number of ranks on this host.
  int local_size;
};

/// Returns once all ranks have joined the store, which rank 0 starts here. Throws an Error that
/// names those that have not come in time.
JoinedStore join_store(const Rendezvous& rendezvous, JoinTimes times);

}  // namespace roundel::detail
