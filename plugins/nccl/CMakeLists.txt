# Always file by file, so that what is installed is compiled as what the stand-in tests.
set(CMAKE_UNITY_BUILD OFF)

# The host code is apart, so that tests can link it to a stand-in for CUDA.
add_library(nccl_host OBJECT backend.cpp gpu_resources.cpp pending_jobs.cpp worker.cpp
            collectives/adasum.cpp collectives/copy_collectives.cpp collectives/fused_view.cpp
            collectives/packer.cpp collectives/reductions.cpp
            runtime/communicator.cpp runtime/cuda.cpp runtime/event_pool.cpp runtime/library.cpp
            runtime/registered_memory.cpp)
target_include_directories(nccl_host PUBLIC ${PROJECT_SOURCE_DIR}/plugins)
target_link_libraries(nccl_host PUBLIC roundel_kernels nccl_headers ${CMAKE_DL_LIBS})
if(NOT NCCL_LIBRARY)
  set(NCCL_LIBRARY libnccl.so.2)
endif()
target_compile_definitions(nccl_host PRIVATE ROUNDEL_NCCL_AT_BUILD="${NCCL_LIBRARY}")
add_library(nccl_bench OBJECT bench.cpp)
target_include_directories(nccl_bench PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
target_link_libraries(nccl_bench PUBLIC roundel_kernels nccl_headers)
if(ROUNDEL_SANITIZE)
  return()
endif()

# CMake 3.25.1, which Debian 12 has, cannot ask nvcc for C++20.
foreach(architecture ${ROUNDEL_CUDA_ARCHITECTURES})
  list(APPEND codes -gencode=arch=compute_${architecture},code=sm_${architecture})
  set(ptx -gencode=arch=compute_${architecture},code=compute_${architecture})
endforeach()
if(ROUNDEL_WERROR)
  set(strictness -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
endif()
add_custom_command(
  OUTPUT kernels.o DEPFILE kernels.d DEPENDS kernels/kernels.cu VERBATIM
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -O3 --fmad=false
          --threads 0 --expt-relaxed-constexpr ${codes} ${ptx} ${strictness} -Xcompiler=-fPIC,-fvisibility=hidden
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/plugins
          -MMD -MF kernels.d -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.cu -o kernels.o)
# With the runtime linked in, only the driver is needed, and the framework's CUDA may be another.
add_library(nccl_kernels STATIC ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
set_target_properties(nccl_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(nccl_kernels PUBLIC CUDA::cudart_static)

add_library(roundel_nccl MODULE)
add_library(roundel_bench_cuda MODULE)
target_link_libraries(roundel_bench_cuda PRIVATE nccl_bench)
foreach(module roundel_nccl roundel_bench_cuda)
  target_link_libraries(${module} PRIVATE nccl_host nccl_kernels)
  target_link_options(${module} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  # They are looked for beside the engine.
  set_target_properties(${module} PROPERTIES LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:roundel>
                        INSTALL_RPATH_USE_LINK_PATH OFF)
  install(TARGETS ${module} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endforeach()
