# Objects, since nothing in the library calls what it exports.
add_library(roundel_checkpoint_files OBJECT export.cpp file.cpp manifest.cpp safetensors.cpp)
target_link_libraries(roundel_checkpoint_files PUBLIC roundel_core roundel_json xxhash)

# It reaches the engine through the public API alone.
add_library(roundel_sparse OBJECT backward.cpp context.cpp distinct_keys.cpp eviction.cpp gather.cpp
            key_index.cpp load.cpp lookup.cpp mapping.cpp messenger.cpp placement.cpp planner.cpp
            pooling.cpp routes.cpp row_sums.cpp save.cpp step.cpp supply.cpp table.cpp
            table_options.cpp table_state.cpp tensors.cpp)
target_link_libraries(roundel_sparse PUBLIC roundel_checkpoint_files roundel_row_kernels)

add_library(roundel_row_kernels STATIC kernels.cpp)
target_link_libraries(roundel_row_kernels PUBLIC roundel_core)
roundel_add_kernels(roundel_row_kernels kernels_simd.cpp -fno-math-errno -fno-trapping-math)
