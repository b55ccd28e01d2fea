add_library(stand_in_calls OBJECT stand_in/call.cpp stand_in/launches.cpp stand_in/machine.cpp
            stand_in/mailbox.cpp stand_in/mappings.cpp stand_in/nccl.cpp stand_in/runtime.cpp)
target_include_directories(stand_in_calls PUBLIC . ${PROJECT_SOURCE_DIR}/plugins)
target_link_libraries(stand_in_calls PUBLIC roundel_kernels nccl_headers)

# The plugin's host code, CUDA and NCCL in one library, which is never installed.
add_library(stand_in SHARED)
target_include_directories(stand_in INTERFACE ${PROJECT_SOURCE_DIR}/plugins)
target_link_libraries(stand_in PRIVATE stand_in_calls nccl_host nccl_bench INTERFACE nccl_headers)
# A framework may have loaded the real CUDA.
target_link_options(stand_in PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic)

add_library(cuda_accelerator OBJECT support/cuda_accelerator.cpp)
target_link_libraries(cuda_accelerator PUBLIC test_support nccl_headers)

add_executable(device_tests device/failure_test.cpp device/kernel_test.cpp device/memory_test.cpp
               device/stream_test.cpp)
target_link_libraries(device_tests PRIVATE conformance thread_job cuda_accelerator stand_in
                      GTest::gtest_main)

# The buffer is small, so that large tensors take several windows.
set(with_stand_in ${CMAKE_COMMAND} -E env ROUNDEL_CUDA_PLUGIN=$<TARGET_FILE:stand_in>
    ROUNDEL_NCCL_LIBRARY=$<TARGET_FILE:stand_in> ROUNDEL_DEVICE_BUFFER=2M)
roundel_test(device ${with_stand_in} $<TARGET_FILE:device_tests> --gtest_filter=-*/Conformance.*)
set(cases 1:0 2:0 3:0 3:1 2_2_1:0 2_2_1:1)
if(ROUNDEL_SANITIZE)
  set(cases 3:0)
endif()
foreach(case ${cases})
  string(REGEX MATCH "(.*):(.)" case ${case})
  roundel_test(conformance.device.${CMAKE_MATCH_1}.reproducible_${CMAKE_MATCH_2} ${with_stand_in}
               ROUNDEL_REPRODUCIBLE=${CMAKE_MATCH_2} $<TARGET_FILE:device_tests>
               --gtest_filter=*/Conformance.*/hosts_${CMAKE_MATCH_1})
endforeach()
roundel_matrix(conformance.device.2.reproducible_0 conformance.device.2_2_1.reproducible_0
               conformance.device.3.reproducible_0 conformance.device.2_2_1.reproducible_1)
if(ROUNDEL_SANITIZE)
  roundel_matrix(device)
  # The longest test starts first, so that it does not run alone at the end.
  set_tests_properties(conformance.device.3.reproducible_0 PROPERTIES COST 1)
  return()
endif()

# ci/gpu runs the first on real GPUs. Here its twin runs.
add_executable(gpu_tests)
target_link_libraries(gpu_tests PRIVATE conformance mpi_job cuda_accelerator CUDA::cudart_static)
add_executable(gpu_tests_on_stand_in)
target_link_libraries(gpu_tests_on_stand_in PRIVATE conformance mpi_job cuda_accelerator stand_in)
roundel_test(conformance.device.processes ${with_stand_in} ${MPIEXEC_EXECUTABLE} -n 2
             $<TARGET_FILE:gpu_tests_on_stand_in> 2)
add_executable(pack_on_stand_in)
target_link_libraries(pack_on_stand_in PRIVATE pack_cuda_main nccl_host stand_in_calls)
roundel_test(pack_benchmark pack_on_stand_in 1 64 3 70001 1)

# With this folder in LD_LIBRARY_PATH, the frameworks' plugins and TensorFlow find GPUs.
set(fake_cuda ${CMAKE_CURRENT_BINARY_DIR}/fake_cuda)
target_sources(stand_in PRIVATE device/cuda_driver.cpp)
add_library(stand_in_libraries SHARED device/cuda_libraries.cpp)
target_link_libraries(stand_in_libraries PRIVATE stand_in)
file(MAKE_DIRECTORY ${fake_cuda})
file(CREATE_LINK ../libstand_in.so ${fake_cuda}/libcuda.so.1 SYMBOLIC)
foreach(name cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusolver.so.11 cusparse.so.12
             cudnn.so.8 cudnn.so.9 nvidia-ml.so.1)
  file(CREATE_LINK ../libstand_in_libraries.so ${fake_cuda}/lib${name} SYMBOLIC)
endforeach()
if(TARGET xla_handlers)
  add_executable(xla_on_stand_in device/xla_mock.cpp device/xla_test.cpp)
  target_link_libraries(xla_on_stand_in PRIVATE xla_handlers test_support stand_in
                        GTest::gtest_main)
  roundel_test(xla ${with_stand_in} LD_LIBRARY_PATH=${fake_cuda}
               ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:xla_on_stand_in>)
endif()
