add_executable(roundel-bench main.cpp measure.cpp options.cpp report.cpp)
target_link_libraries(roundel-bench PRIVATE roundel roundel_core roundel_json Boost::program_options
                      MPI::MPI_C)
