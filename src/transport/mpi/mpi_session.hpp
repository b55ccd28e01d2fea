#pragma once

#include "util/time.hpp"

namespace roundel::detail {

/// Starts MPI unless the program has. MPI cannot start twice, so it then runs until the process
/// exits. `before_finalize` is called before MPI ends, whoever ends it. A long wait for other ranks
/// at exit is reported once every `warning_period`.
void start_mpi(void (*before_finalize)(), Time warning_period);

[[nodiscard]] bool mpi_is_running();

/// All processes of the launcher call this together. Throws if one is exiting instead.
void require_all_processes();

/// Records that a job spans hosts, so that the exit closes their connections safely.
void note_other_hosts(int ranks);

/// Makes the exit abort the job, since MPI_Finalize would wait for ranks that no longer answer.
void give_up_on_mpi();

}  // namespace roundel::detail
