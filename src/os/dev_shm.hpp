#pragma once

namespace roundel::detail {

/// Call this before MPI starts, with the number of ranks on this host. If /dev/shm is small, as in
/// a container, it sets the variables that make MPI use less of it. Throws an Error if even that
/// does not fit, since MPI would die of SIGBUS. A second call does no harm.
void fit_mpi_into_dev_shm(int local_ranks);

}  // namespace roundel::detail
