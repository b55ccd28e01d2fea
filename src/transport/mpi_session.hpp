#pragma once

namespace roundel::detail {

/// Starts MPI unless the program has. MPI cannot start twice, so it then runs until the process
/// exits. `before_finalize` is called before MPI ends, whoever ends it.
void start_mpi(void (*before_finalize)());

/// Leaves out MPI_Finalize at exit, where it would wait for ranks that no longer answer.
void give_up_on_mpi();

}  // namespace roundel::detail
