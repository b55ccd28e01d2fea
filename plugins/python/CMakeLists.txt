find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS native/agreements.cpp
                    native/collectives.cpp native/dlpack.cpp native/handles.cpp native/module.cpp
                    native/tables.cpp native/checkpoints.cpp native/checksums.cpp
                    native/elastic.cpp native/gradient_memory.cpp)
target_link_libraries(_native PRIVATE roundel roundel_kernels roundel_status xxhash)
set_source_files_properties(native/module.cpp PROPERTIES
                            COMPILE_DEFINITIONS ROUNDEL_NCCL_VERSION=${roundel_nccl_version})
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
install(TARGETS _native LIBRARY DESTINATION .)
