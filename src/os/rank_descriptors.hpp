#pragma once

namespace roundel::detail {

/// Raises the limit on open files for one of `ranks` ranks. Some networks need a socket for each
/// peer, so it asks for that many if the hard limit allows. Throws an Error if the limit is too low
/// for MPI to start.
void allow_descriptors_for_rank(int ranks);

}  // namespace roundel::detail
