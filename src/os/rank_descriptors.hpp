#pragma once

namespace roundel::detail {

/// Raises the limit on open files for one of `ranks` ranks. Whether it needs a socket for each peer
/// depends on the network, so this takes what it can. Throws an Error if MPI could not even start.
void allow_descriptors_for_rank(int ranks);

}  // namespace roundel::detail
