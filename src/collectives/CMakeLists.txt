add_library(roundel_collectives STATIC adasum.cpp allreduce.cpp alltoall.cpp cells.cpp exchange.cpp
            pieces.cpp reducescatter.cpp spread.cpp team.cpp)
target_link_libraries(roundel_collectives PUBLIC roundel_transport roundel_kernels)
