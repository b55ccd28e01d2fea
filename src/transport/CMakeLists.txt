add_library(roundel_transport STATIC adasum.cpp allreduce.cpp alltoall.cpp arena.cpp cells.cpp
            channel.cpp doorbell.cpp exchange.cpp host.cpp pieces.cpp pipe.cpp reducescatter.cpp
            shared_memory.cpp spread.cpp team.cpp)
target_link_libraries(roundel_transport PUBLIC roundel_core)

add_library(roundel_mpi STATIC exit_check.cpp mpi_network.cpp mpi_session.cpp)
target_link_libraries(roundel_mpi PUBLIC roundel_transport PRIVATE MPI::MPI_C)

if(ROUNDEL_BUILD_TESTS)
  add_library(roundel_in_process STATIC in_process_network.cpp)
  target_link_libraries(roundel_in_process PUBLIC roundel_transport)
endif()
