add_library(roundel_bootstrap INTERFACE)
target_link_libraries(roundel_bootstrap INTERFACE roundel_util)

add_library(roundel_shm STATIC shm/arena.cpp shm/host.cpp shm/notifier.cpp shm/pipe.cpp)
target_link_libraries(roundel_shm PUBLIC roundel_bootstrap)

add_library(roundel_transport STATIC channel.cpp eager_slots.cpp)
target_link_libraries(roundel_transport PUBLIC roundel_shm)

# The part of mpi/library that loads no MPI. The launcher links only this part.
add_library(roundel_mpi_setup STATIC mpi/library/installation.cpp mpi/library/network_variables.cpp)
target_compile_definitions(roundel_mpi_setup
                           PRIVATE ROUNDEL_MULTIARCH_FOLDER="lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu")
target_link_libraries(roundel_mpi_setup PUBLIC roundel_os PRIVATE ${CMAKE_DL_LIBS})

add_library(roundel_mpi_library STATIC mpi/library/binding.cpp mpi/library/loader.cpp)
target_link_libraries(roundel_mpi_library PUBLIC roundel_mpi_setup PRIVATE ${CMAKE_DL_LIBS})

add_library(roundel_store STATIC bootstrap/pmi_protocol.cpp bootstrap/pmi_relay.cpp
            bootstrap/pmi_server.cpp bootstrap/rendezvous_wait.cpp bootstrap/store_client.cpp
            bootstrap/store_server.cpp bootstrap/torch_pmi.cpp bootstrap/torch_rendezvous.cpp
            bootstrap/torch_store.cpp)
target_link_libraries(roundel_store PUBLIC roundel_os)

add_library(roundel_mpi STATIC mpi/exit_check.cpp mpi/launchers.cpp mpi/mpi_session.cpp
            mpi/mpi_start.cpp mpi/mpi_transport.cpp mpi/pmi_descriptor.cpp)
target_link_libraries(roundel_mpi PUBLIC roundel_transport roundel_kernels roundel_status
                      roundel_mpi_library roundel_store)

if(ROUNDEL_BUILD_TESTS)
  add_library(roundel_in_process STATIC in_process/in_process_transport.cpp)
  target_link_libraries(roundel_in_process PUBLIC roundel_transport)
endif()
