# It takes TensorFlow's C API from the process that loads it, so it needs no TensorFlow to build.
add_library(roundel_tensorflow MODULE allocator.cpp device.cpp pending_op.cpp resource_handle.cpp ops.cpp
            tables.cpp tensorflow_api.cpp tensors.cpp op_handle.cpp waiter.cpp)
target_link_libraries(roundel_tensorflow PRIVATE roundel_request roundel_json Threads::Threads
                      ${CMAKE_DL_LIBS})
# nodelete: TensorFlow keeps pointers into the library.
target_link_options(roundel_tensorflow PRIVATE LINKER:--no-undefined LINKER:-z,nodelete
                    LINKER:--exclude-libs,ALL)
set_target_properties(roundel_tensorflow PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS roundel_tensorflow LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
