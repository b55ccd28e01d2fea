add_library(roundel_os STATIC descriptor.cpp environment.cpp interfaces.cpp slurm.cpp socket.cpp)
target_link_libraries(roundel_os PUBLIC roundel_util)
