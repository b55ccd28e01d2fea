#pragma once

#include "transport/bootstrap/torch_store.hpp"

namespace roundel::detail {

/// Answers one rank's PMI from torchrun's store, on a thread of its own, and returns the connection
/// to that thread. `store` is in the job's folder. A rank that is silent for `peer_timeout` counts
/// as lost, unless that is zero.
Connection serve_pmi_from(TorchStore store, PmiJob job, int rank, Time peer_timeout);

}  // namespace roundel::detail
