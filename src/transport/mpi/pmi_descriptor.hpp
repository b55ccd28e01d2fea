// MPICH's launchers give each rank a socket, whose number is in PMI_FD. Python's subprocess closes
// it for a child, and os.system leaves it open.
#pragma once

#include "util/time.hpp"

namespace roundel::detail {

/// Whether PMI_FD names a socket that this process has inherited, and that MPI can still use.
bool has_pmi_descriptor();

/// Claims the PMI socket, and so its rank, for this process. If a wrapper process has closed the
/// socket for its child, copies it from that wrapper. Throws an Error if the system forbids that,
/// or if another process is or was the rank.
void claim_pmi_descriptor();

/// Tells the launcher that this rank is exiting cleanly, unless MPI_Finalize has already done so
/// and closed the socket. MPICH 5 does that only in an exit handler.
void finalize_pmi(Time timeout);

}  // namespace roundel::detail
