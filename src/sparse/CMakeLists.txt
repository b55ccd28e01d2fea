# It reaches the engine through the public API alone.
add_library(roundel_sparse OBJECT backward.cpp context.cpp eviction.cpp export.cpp file.cpp
            gather.cpp key_index.cpp load.cpp lookup.cpp manifest.cpp mapping.cpp
            messenger.cpp placement.cpp planner.cpp pooling.cpp routes.cpp row_sums.cpp
            safetensors.cpp save.cpp step.cpp supply.cpp table.cpp table_options.cpp
            table_state.cpp tensors.cpp)
target_link_libraries(roundel_sparse PUBLIC roundel_core roundel_json roundel_row_kernels xxhash)

add_library(roundel_row_kernels STATIC kernels.cpp)
target_link_libraries(roundel_row_kernels PUBLIC roundel_core)
roundel_add_kernels(roundel_row_kernels kernels_simd.cpp -fno-math-errno -fno-trapping-math)
