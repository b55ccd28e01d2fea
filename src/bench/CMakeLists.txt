add_executable(roundel-bench calls.cpp check.cpp collective.cpp gpu.cpp main.cpp measure.cpp
               options.cpp placement.cpp report.cpp runner.cpp)
target_link_libraries(roundel-bench PRIVATE roundel roundel_kernels roundel_json Boost::program_options
                      MPI::MPI_C ${CMAKE_DL_LIBS})
