add_library(roundel_core STATIC byte_count.cpp codec.cpp config.cpp gram.cpp kernel_wide.cpp
            layout.cpp log.cpp process.cpp reducer.cpp reminder.cpp stream_copy.cpp tensor.cpp)
target_include_directories(roundel_core PUBLIC ${PROJECT_SOURCE_DIR}/include
                           ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(roundel_core PUBLIC Boost::headers fmt::fmt-header-only Threads::Threads)

function(roundel_add_kernels isa)
  add_library(roundel_kernels_${isa} OBJECT kernel_simd.cpp)
  target_include_directories(roundel_kernels_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/include
                             ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(roundel_kernels_${isa} PRIVATE ROUNDEL_ISA=${isa})
  target_compile_options(roundel_kernels_${isa} PRIVATE ${ARGN})
  target_sources(roundel_core PRIVATE $<TARGET_OBJECTS:roundel_kernels_${isa}>)
endfunction()

roundel_add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  roundel_add_kernels(avx2 -mavx2 -mf16c)
  roundel_add_kernels(avx512 -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
