# Sets roundel_has_cuda, and for the plugin the target nccl_headers.
set(ROUNDEL_CUDA AUTO CACHE STRING "Build the GPU plugin: ON, OFF, or AUTO if CUDA and NCCL are found")
set(ROUNDEL_CUDA_ARCHITECTURES 80 90 CACHE STRING "Cards to compile for; later ones use the last's PTX")

set(roundel_has_cuda OFF)
set(roundel_nccl_version 0)
if(NOT ROUNDEL_CUDA)
  return()
endif()
find_package(CUDAToolkit 12.5 QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT NCCL_INCLUDE_DIR)
  set(level FATAL_ERROR)
  if(ROUNDEL_CUDA STREQUAL AUTO)
    set(level STATUS)
  endif()
  message(${level} "The GPU plugin needs the CUDA Toolkit 12.5 or later and nccl.h, and one is "
                   "missing. CUDAToolkit_ROOT and NCCL_ROOT say where they are.")
  return()
endif()

set(roundel_has_cuda ON)
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${NCCL_INCLUDE_DIR}/.. PATH_SUFFIXES lib lib64)
file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h version_line REGEX "define NCCL_VERSION_CODE")
string(REGEX MATCH "[0-9]+" roundel_nccl_version "${version_line}")
add_library(nccl_headers INTERFACE)
target_include_directories(nccl_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS}
                           ${NCCL_INCLUDE_DIR})
