#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/transport.hpp"

namespace roundel::detail {

/// Connects ranks of a communicator (MPI_COMM_WORLD by default) over a private one. They call this
/// together. No `ranks` means all.
std::unique_ptr<Transport> mpi_transport(std::optional<int> comm, const std::vector<int>& ranks);

}  // namespace roundel::detail
