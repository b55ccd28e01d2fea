#pragma once

#include <memory>

#include "transport/network.hpp"

namespace roundel::detail {

/// Connects all ranks of MPI_COMM_WORLD, which call this together, over a private communicator.
std::unique_ptr<Network> mpi_network();

}  // namespace roundel::detail
