add_library(roundel_os STATIC cgroup.cpp descriptor.cpp dev_shm.cpp environment.cpp
            interfaces.cpp processes.cpp rank_descriptors.cpp slurm.cpp socket.cpp)
target_link_libraries(roundel_os PUBLIC roundel_util)
