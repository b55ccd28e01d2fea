add_executable(simulate_protocol simulate_protocol.cpp)
target_link_libraries(simulate_protocol PRIVATE roundel_protocol roundel_json)

if(NOT ROUNDEL_SANITIZE)
  # The full range takes four times as long.
  add_test(NAME protocol_scaling COMMAND simulate_protocol --max-ranks 1024)
  set_tests_properties(protocol_scaling PROPERTIES TIMEOUT 600)
endif()

if(roundel_has_cuda AND NOT ROUNDEL_SANITIZE)
  add_library(pack_cuda_main OBJECT pack_cuda.cpp)
  target_link_libraries(pack_cuda_main PRIVATE nccl_host)
  add_executable(pack_cuda)
  target_link_libraries(pack_cuda PRIVATE pack_cuda_main nccl_host nccl_kernels)
endif()
