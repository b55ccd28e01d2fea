add_library(roundel_kernels STATIC codec.cpp doubles.cpp gram.cpp kernel_wide.cpp reducer.cpp
            rounding.cpp copy.cpp)
target_link_libraries(roundel_kernels PUBLIC roundel_util)

# Adds a build of `source` for each instruction set to `target`. Further arguments are options.
function(roundel_add_kernels target source)
  set(sets baseline)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    list(APPEND sets avx2 avx512)
  endif()
  set(avx2_options -mavx2 -mf16c)
  set(avx512_options -mavx512bw -mavx512dq -mavx512vl -mf16c)
  foreach(isa ${sets})
    add_library(${target}_${isa} OBJECT ${source})
    target_include_directories(${target}_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/include
                               ${PROJECT_SOURCE_DIR}/src)
    target_compile_definitions(${target}_${isa} PRIVATE ROUNDEL_ISA=${isa})
    target_compile_options(${target}_${isa} PRIVATE ${${isa}_options} ${ARGN})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()

roundel_add_kernels(roundel_kernels kernel_simd.cpp)
