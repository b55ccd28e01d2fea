add_executable(roundelrun exec.cpp job.cpp main.cpp options.cpp)
target_compile_definitions(roundelrun PRIVATE ROUNDEL_VERSION="${PROJECT_VERSION}"
                           ROUNDEL_MPIEXEC="${MPIEXEC_EXECUTABLE}")
target_link_libraries(roundelrun PRIVATE roundel_core Boost::program_options)
