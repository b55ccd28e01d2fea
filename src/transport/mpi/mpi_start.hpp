#pragma once

#include <filesystem>
#include <optional>

#include "roundel/export.h"
#include "status/parent_rank.hpp"
#include "transport/bootstrap/rendezvous.hpp"
#include "transport/mpi/library/mpi.hpp"
#include "util/config.hpp"

namespace roundel::detail {

/// Loads the MPI that suits the launcher and calls MPI_Init, after standing in for MPI's launcher
/// if there is none. It throws only before MPI_Init, so it may be called again.
ROUNDEL_API Mpi& init_mpi(const Config& config, const std::optional<Rendezvous>& offered = {});

/// mpi4py calls MPI_Init when it is imported. If a wrapper has closed or used up this rank's
/// connection to its launcher, this makes another first.
ROUNDEL_API void reconnect_for_mpi4py();

/// The error for a rank's child process that tries to communicate.
std::string describe_child_of(const RankPlace& parent);

/// The file that mpi4py must load to share the MPI that Roundel has, or will take.
ROUNDEL_API std::filesystem::path mpi_for_mpi4py();

}  // namespace roundel::detail
