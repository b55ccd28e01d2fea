find_package(GTest REQUIRED)

# Roundel needs no MPI to build. These tests call one themselves, for the expected values.
# Debian can have several MPIs at once, and its plain `mpiexec` is then Open MPI's.
if(NOT MPI_C_COMPILER AND NOT MPI_HOME AND NOT DEFINED ENV{MPI_HOME})
  find_program(ROUNDEL_FIRST_MPIEXEC NAMES mpiexec.mpich mpiexec NAMES_PER_DIR)
  if(ROUNDEL_FIRST_MPIEXEC MATCHES "\\.mpich$")
    set(MPI_EXECUTABLE_SUFFIX .mpich)
  endif()
endif()
find_package(MPI 3.0 REQUIRED COMPONENTS C)
target_compile_definitions(MPI::MPI_C INTERFACE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)

add_library(test_support STATIC support/values.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC roundel_kernels GTest::gmock)

# The one suite that every transport must pass. It uses the public API alone.
add_library(conformance OBJECT conformance/allreduce_test.cpp conformance/errors_test.cpp
            conformance/members_test.cpp conformance/copy_test.cpp conformance/eager_test.cpp
            conformance/ordering_test.cpp conformance/scatter_test.cpp conformance/soak_test.cpp
            conformance/variants_test.cpp support/engine.cpp support/random_call.cpp)
target_link_libraries(conformance PUBLIC test_support)

add_library(thread_job OBJECT support/thread_job.cpp)
target_link_libraries(thread_job PUBLIC test_support roundel_engine roundel_in_process)
add_library(no_accelerator OBJECT support/no_accelerator.cpp)
target_link_libraries(no_accelerator PUBLIC test_support)

add_executable(in_process_tests unit/distinct_keys_test.cpp threads/failure_test.cpp
               threads/huge_test.cpp threads/reproducibility_test.cpp threads/stall_test.cpp
               threads/tables_test.cpp)
target_link_libraries(in_process_tests PRIVATE conformance thread_job no_accelerator
                      roundel_sparse GTest::gtest_main)

add_executable(unit_tests unit/arena_test.cpp unit/config_test.cpp unit/kernel_test.cpp
               unit/pipe_test.cpp unit/failure_tracker_test.cpp unit/simulation_test.cpp
               unit/summary_test.cpp
               unit/heap_test.cpp unit/os_test.cpp unit/pmi_relay_test.cpp unit/wire_test.cpp)
target_link_libraries(unit_tests PRIVATE test_support roundel_monitor roundel_job
                      roundel_collectives roundel_store GTest::gtest_main)
include(fuzz/tests.cmake)

function(roundel_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT GTEST_BRIEF=1)
endfunction()

roundel_test(unit unit_tests)
roundel_test(threads in_process_tests --gtest_filter=-*/Conformance.*:Huge.*)
# These repeat other tests, and run under `ci/test --matrix`.
function(roundel_matrix)
  foreach(name ${ARGN})
    if(TEST ${name})
      set_property(TEST ${name} APPEND PROPERTY LABELS matrix)
    endif()
  endforeach()
endfunction()

set(layouts 1 2 3 5 1_1 1_1_1 2_2 2_2_1 3_2_interleaved 1_1_1_1_1 10_1)
if(ROUNDEL_SANITIZE)
  set(layouts 1 3 1_1 2_2_1)  # Each takes many times as long.
endif()
foreach(hosts ${layouts})
  roundel_test(conformance.threads.${hosts} in_process_tests
               --gtest_filter=*/Conformance.*/hosts_${hosts})
endforeach()

list(REMOVE_ITEM layouts 1 3 2_2_1)
if(ROUNDEL_SANITIZE)
  set(layouts 1 3 1_1)
endif()
list(TRANSFORM layouts PREPEND conformance.threads.)
roundel_matrix(${layouts})
if(ROUNDEL_SANITIZE STREQUAL thread)
  roundel_matrix(unit)
endif()

if(NOT ROUNDEL_SANITIZE)
  add_library(mpi_job OBJECT support/mpi_job.cpp)
  target_link_libraries(mpi_job PUBLIC test_support roundel MPI::MPI_C)
endif()
if(roundel_has_cuda)
  include(device/tests.cmake)
endif()

# MPI's own libraries are not instrumented, and shadow memory would multiply the huge tensors.
if(ROUNDEL_SANITIZE)
  add_custom_target(sanitized_tests DEPENDS unit_tests in_process_tests
                    $<TARGET_NAME_IF_EXISTS:device_tests>)
  return()
endif()
roundel_test(huge in_process_tests --gtest_filter=Huge.*)
roundel_matrix(huge)

add_executable(mpi_tests c_api_test.cpp)
target_link_libraries(mpi_tests PRIVATE conformance mpi_job no_accelerator)

function(roundel_mpi_test name)
  roundel_test(${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS mpi)
endfunction()

set(suite $<TARGET_FILE:mpi_tests>)
roundel_mpi_test(conformance.no_launcher ${suite} 1)
foreach(ranks 1 2 3 5)
  set(job ${MPIEXEC_EXECUTABLE} -n ${ranks} ${suite} ${ranks})
  roundel_mpi_test(conformance.shared_memory.${ranks} ${job})
  roundel_mpi_test(conformance.mpi.${ranks} ${CMAKE_COMMAND} -E env ROUNDEL_SHARED_MEMORY=0 ${job})
endforeach()

# Hydra takes each loopback address for a host of its own.
set(on_hosts ${MPIEXEC_EXECUTABLE} -launcher fork -localhost 127.0.0.1 -hosts)
roundel_mpi_test(conformance.hierarchical.2_1 ${on_hosts} 127.0.0.2:2,127.0.0.3:1 -n 3 ${suite} 2 1)
roundel_mpi_test(conformance.hierarchical.2_2 ${on_hosts} 127.0.0.2:2,127.0.0.3:2 -n 4 ${suite} 2 2)
roundel_mpi_test(conformance.hierarchical.2_2_1 ${on_hosts} 127.0.0.2:2,127.0.0.3:2,127.0.0.4:1
                 -n 5 ${suite} 2 2 1)

roundel_matrix(conformance.shared_memory.1 conformance.shared_memory.3 conformance.shared_memory.5
               conformance.mpi.1 conformance.mpi.2 conformance.mpi.5 conformance.hierarchical.2_2
               conformance.hierarchical.2_2_1)

add_executable(killed_job killed_job.cpp)
target_link_libraries(killed_job PRIVATE roundel)
roundel_mpi_test(killed_job ${CMAKE_CURRENT_SOURCE_DIR}/killed_job.sh ${MPIEXEC_EXECUTABLE} -n 2
                 $<TARGET_FILE:killed_job>)
set_tests_properties(killed_job PROPERTIES RUN_SERIAL ON)
