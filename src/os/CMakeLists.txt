add_library(roundel_os STATIC ancestors.cpp cgroup.cpp descriptor.cpp dev_shm.cpp environment.cpp
            interfaces.cpp rank_descriptors.cpp slurm.cpp socket.cpp)
target_link_libraries(roundel_os PUBLIC roundel_util)
