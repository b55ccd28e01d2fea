# Objects, since nothing in the library calls what it exports.
add_library(roundel_checkpoint_files OBJECT checkpoint/export.cpp checkpoint/file.cpp
            checkpoint/manifest.cpp checkpoint/merged_rows.cpp checkpoint/safetensors.cpp)
target_link_libraries(roundel_checkpoint_files PUBLIC roundel_util roundel_json xxhash)

# It reaches the engine through the public API alone.
add_library(roundel_sparse OBJECT table/distinct_keys.cpp table/key_index.cpp table/mapping.cpp
            table/placement.cpp table/planner.cpp table/row_sums.cpp table/table.cpp
            table/table_options.cpp table/table_state.cpp table/tensors.cpp lookup/backward.cpp
            lookup/context.cpp lookup/eviction.cpp lookup/gather.cpp lookup/lookup.cpp
            lookup/command_exchange.cpp lookup/pooling.cpp lookup/routes.cpp lookup/step.cpp
            lookup/lookup_server.cpp table/string_keys.cpp checkpoint/load.cpp checkpoint/save.cpp)
target_link_libraries(roundel_sparse PUBLIC roundel_checkpoint_files roundel_row_kernels)

add_library(roundel_row_kernels STATIC table/kernels.cpp)
target_link_libraries(roundel_row_kernels PUBLIC roundel_kernels)
roundel_add_kernels(roundel_row_kernels table/kernels_simd.cpp -fno-math-errno -fno-trapping-math)
