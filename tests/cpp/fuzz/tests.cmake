add_library(parsers OBJECT fuzz/parsers.cpp)
target_include_directories(parsers PUBLIC .)
target_compile_definitions(parsers PRIVATE
                           ROUNDEL_CHECKPOINT="${PROJECT_SOURCE_DIR}/tests/checkpoints/version1")
target_link_libraries(parsers PUBLIC roundel_checkpoint_files roundel_protocol roundel_cli)

target_sources(unit_tests PRIVATE fuzz/inputs_test.cpp)
target_link_libraries(unit_tests PRIVATE parsers roundel_checkpoint_files)
set_source_files_properties(fuzz/inputs_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            ROUNDEL_INPUTS="${CMAKE_CURRENT_LIST_DIR}/inputs")

# ci/fuzz builds it.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cpp)
target_link_libraries(fuzzer PRIVATE parsers roundel_checkpoint_files)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
