# What runs on every host.
add_library(roundel_process STATIC process/descriptor_limits.cpp process/job_spec.cpp
            process/process_reaper.cpp process/rendezvous.cpp
            process/shim_command.cpp process/spawn.cpp process/ssh.cpp)
target_compile_definitions(roundel_process PUBLIC ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_process PUBLIC roundel_mpi_setup roundel_status PRIVATE roundel_json)

add_executable(roundel-shim shim/main.cpp shim/rank.cpp shim/rank_group.cpp shim/remote.cpp
               shim/variables.cpp shim/host_agent.cpp)
target_link_libraries(roundel-shim PRIVATE roundel_process)

add_library(roundel_cli STATIC cli/about.cpp cli/check_build.cpp cli/config_file.cpp
            cli/elastic_flags.cpp cli/env_flags.cpp cli/hosts.cpp cli/misspelling.cpp
            cli/options.cpp cli/parse.cpp cli/scheduler.cpp)
set_source_files_properties(cli/check_build.cpp PROPERTIES
                            COMPILE_DEFINITIONS ROUNDEL_NCCL_VERSION=${roundel_nccl_version})
target_link_libraries(roundel_cli PUBLIC roundel_process PRIVATE yaml-cpp::yaml-cpp)

add_library(roundel_job STATIC job/caller.cpp job/console.cpp job/failure_tracker.cpp job/job.cpp
            job/mpiexec.cpp job/stdin_forwarder.cpp job/summary.cpp job/world.cpp)
target_link_libraries(roundel_job PUBLIC roundel_cli)

add_library(roundel_elastic STATIC elastic/discovery.cpp elastic/elastic.cpp elastic/host_agent.cpp
            elastic/host_pool.cpp elastic/state_dir.cpp)
target_link_libraries(roundel_elastic PUBLIC roundel_job)

add_executable(roundelrun launch.cpp main.cpp)
target_link_libraries(roundelrun PRIVATE roundel_elastic)
