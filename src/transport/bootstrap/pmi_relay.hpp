// Replaces an MPI launcher. MPICH talks to a thread in its own process, which relays the lines to
// the store. That thread also detects a rank's death, which MPICH cannot handle.
#pragma once

#include <optional>

#include "os/socket.hpp"
#include "roundel/export.h"

namespace roundel::detail {

/// Returns the descriptor to give MPICH in PMI_FD. Until mpi_has_started(), the loss of a rank ends
/// this process with a message, since MPI_Init cannot be interrupted.
int start_pmi_relay(Connection store);

void mpi_has_started();

/// A rank whose process has ended without finalizing MPI. Always empty if no relay is running.
ROUNDEL_API std::optional<int> lost_rank();

}  // namespace roundel::detail
