# What runs on every host.
add_library(roundel_launch STATIC descriptor.cpp interfaces.cpp keeper.cpp plan.cpp spawn.cpp
            ssh.cpp)
target_compile_definitions(roundel_launch PUBLIC ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_launch PUBLIC roundel_core PRIVATE roundel_json)

add_executable(roundel-shim shim/main.cpp shim/rank.cpp shim/remote.cpp shim/variables.cpp
               shim/warden.cpp)
target_link_libraries(roundel-shim PRIVATE roundel_launch)

include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
unset(ROUNDEL_OPEN_MPI CACHE)
set(CMAKE_REQUIRED_QUIET ON)
check_symbol_exists(OPEN_MPI mpi.h ROUNDEL_OPEN_MPI)

add_library(roundel_roll STATIC roll.cpp)
target_link_libraries(roundel_roll PUBLIC roundel_launch)

# What reads the text that people type.
add_library(roundel_typed STATIC config_file.cpp hosts.cpp tuning.cpp typed.cpp)
target_link_libraries(roundel_typed PUBLIC roundel_launch
                      PRIVATE Boost::program_options yaml-cpp::yaml-cpp)

add_executable(roundelrun about.cpp caller.cpp console.cpp input.cpp job.cpp launch.cpp main.cpp
               misspelling.cpp mpiexec.cpp options.cpp world.cpp
               elastic/discovery.cpp elastic/elastic.cpp elastic/flags.cpp elastic/fleet.cpp
               elastic/state_dir.cpp elastic/warden.cpp)
set_source_files_properties(about.cpp PROPERTIES
                            COMPILE_DEFINITIONS ROUNDEL_NCCL_VERSION=${roundel_nccl_version})
set_source_files_properties(mpiexec.cpp PROPERTIES COMPILE_DEFINITIONS
    "ROUNDEL_MPIEXEC=\"${MPIEXEC_EXECUTABLE}\";ROUNDEL_OPEN_MPI=$<BOOL:${ROUNDEL_OPEN_MPI}>")
target_link_libraries(roundelrun PRIVATE roundel_roll roundel_typed)
