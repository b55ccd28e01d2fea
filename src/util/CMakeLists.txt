add_library(roundel_util STATIC byte_count.cpp config.cpp heap.cpp layout.cpp log.cpp paths.cpp
            process.cpp periodic_warning.cpp shared_memory.cpp tensor.cpp)
target_include_directories(roundel_util PUBLIC ${PROJECT_SOURCE_DIR}/include
                           ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(roundel_util PUBLIC Boost::headers ${roundel_fmt} Threads::Threads)

add_library(roundel_json STATIC json.cpp)
target_link_libraries(roundel_json PUBLIC Boost::headers)
