#pragma once

#include <optional>

#include "transport/bootstrap/rendezvous.hpp"
#include "util/config.hpp"

namespace roundel::detail {

inline constexpr const char* kWaitAtExit = "at its exit for the other ranks to exit";

/// Starts MPI unless the program has. MPI cannot start twice, so it then runs until the process
/// exits. `before_finalize` is called before MPI ends, whoever ends it, with the exit status
/// or with 0 if the program ends MPI itself.
void start_mpi(void (*before_finalize)(int status), const Config& config,
               const std::optional<Rendezvous>& offered);

/// All processes of the launcher call this together. Throws if one is exiting instead.
void require_all_processes();

/// All ranks of a job call this to prepare for MPI's shutdown. The shutdown compares their mirrored
/// variables, and closes the connections between hosts safely.
void note_job(int ranks, bool spans_hosts);

/// Makes the exit abort the job, since MPI_Finalize would wait for ranks that no longer answer.
void give_up_on_mpi();

/// Ends the process, and runs no exit handler but that of start_mpi().
[[noreturn]] void end_mpi_and_exit(int status);

}  // namespace roundel::detail
