# Tables reach the engine through the public API alone.
add_library(roundel_row_kernels STATIC table/kernels.cpp)
target_link_libraries(roundel_row_kernels PUBLIC roundel_kernels)
roundel_add_kernels(roundel_row_kernels table/kernels_simd.cpp -fno-math-errno -fno-trapping-math)

# These are objects, since nothing in libroundel calls what they export.
add_library(roundel_table OBJECT table/distinct_keys.cpp table/key_index.cpp table/mapping.cpp
            table/placement.cpp table/planner.cpp table/row_sums.cpp table/string_keys.cpp
            table/table.cpp table/table_options.cpp table/table_state.cpp table/tensors.cpp)
target_link_libraries(roundel_table PUBLIC roundel_row_kernels xxhash)

add_library(roundel_lookup OBJECT lookup/backward.cpp lookup/command_exchange.cpp lookup/context.cpp
            lookup/eviction.cpp lookup/gather.cpp lookup/lookup.cpp lookup/lookup_server.cpp
            lookup/pooling.cpp lookup/routes.cpp lookup/step.cpp)
target_link_libraries(roundel_lookup PUBLIC roundel_table)

# The files' formats are apart, so that they can be fuzzed without an engine.
add_library(roundel_checkpoint_files OBJECT checkpoint/export.cpp checkpoint/file.cpp
            checkpoint/manifest.cpp checkpoint/merged_rows.cpp checkpoint/safetensors.cpp)
target_link_libraries(roundel_checkpoint_files PUBLIC roundel_util roundel_json xxhash)

add_library(roundel_checkpoint OBJECT checkpoint/load.cpp checkpoint/save.cpp)
target_link_libraries(roundel_checkpoint PUBLIC roundel_checkpoint_files roundel_lookup)

# CMake does not pass objects on to the targets that link indirectly.
add_library(roundel_sparse INTERFACE)
foreach(layer roundel_table roundel_lookup roundel_checkpoint_files roundel_checkpoint)
  target_link_libraries(roundel_sparse INTERFACE ${layer} $<TARGET_OBJECTS:${layer}>)
endforeach()
