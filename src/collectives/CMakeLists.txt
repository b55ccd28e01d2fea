add_library(roundel_collectives STATIC adasum.cpp allreduce.cpp alltoall.cpp peer_staging.cpp
            inter_host_allreduce.cpp fused_view.cpp reducescatter.cpp broadcast_allgather.cpp
            active_group.cpp)
target_link_libraries(roundel_collectives PUBLIC roundel_transport roundel_kernels)
