add_executable(roundel-bench calls.cpp check.cpp collective.cpp flags.cpp gpu.cpp hosts.cpp
               main.cpp measure.cpp options.cpp report.cpp runner.cpp)
target_link_libraries(roundel-bench PRIVATE roundel roundel_kernels roundel_json ${CMAKE_DL_LIBS})
