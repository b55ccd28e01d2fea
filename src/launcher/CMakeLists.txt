# What runs on every host.
add_library(roundel_process STATIC process/descriptor_limits.cpp process/job_spec.cpp
            process/process_reaper.cpp process/rendezvous.cpp
            process/shim_command.cpp process/spawn.cpp process/ssh.cpp)
target_compile_definitions(roundel_process PUBLIC ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_process PUBLIC roundel_mpi_setup roundel_status PRIVATE roundel_json)

add_executable(roundel-shim shim/main.cpp shim/rank.cpp shim/rank_group.cpp shim/remote.cpp
               shim/variables.cpp shim/host_agent.cpp)
target_link_libraries(roundel-shim PRIVATE roundel_process)

# What reads the ranks' status events.
add_library(roundel_job_status STATIC job/failure_tracker.cpp job/summary.cpp)
target_link_libraries(roundel_job_status PUBLIC roundel_process)

# What reads the text that people type.
add_library(roundel_cli STATIC cli/config_file.cpp cli/hosts.cpp cli/env_flags.cpp cli/parse.cpp)
target_link_libraries(roundel_cli PUBLIC roundel_process PRIVATE yaml-cpp::yaml-cpp)

add_executable(roundelrun launch.cpp main.cpp cli/about.cpp cli/check_build.cpp
               cli/elastic_flags.cpp cli/misspelling.cpp cli/options.cpp cli/scheduler.cpp
               job/caller.cpp job/console.cpp job/input.cpp job/job.cpp job/mpiexec.cpp
               job/world.cpp elastic/discovery.cpp elastic/elastic.cpp elastic/host_pool.cpp
               elastic/state_dir.cpp elastic/host_agent.cpp)
set_source_files_properties(cli/check_build.cpp PROPERTIES
                            COMPILE_DEFINITIONS ROUNDEL_NCCL_VERSION=${roundel_nccl_version})
target_link_libraries(roundelrun PRIVATE roundel_job_status roundel_cli)
