add_library(roundel_device STATIC device/allocator.cpp device/device_context.cpp
            device/device_group.cpp device/plugin.cpp)
target_link_libraries(roundel_device PUBLIC roundel_collectives ${CMAKE_DL_LIBS})

add_library(roundel_operations STATIC operations/process_set.cpp operations/registry.cpp)
target_link_libraries(roundel_operations PUBLIC roundel_device roundel_protocol roundel_status)

add_library(roundel_monitor STATIC monitor/heartbeat.cpp monitor/monitor.cpp monitor/pending_ops.cpp
            monitor/recorder.cpp monitor/time_account.cpp monitor/timeline.cpp
            monitor/trace_file.cpp)
target_link_libraries(roundel_monitor PUBLIC roundel_operations)

# Separate from libroundel, so that tests can run it on any transport.
add_library(roundel_engine STATIC copy_collectives.cpp device_backend.cpp driver.cpp
            eager_collectives.cpp engine.cpp executor.cpp outputs.cpp progress.cpp
            reduce_collectives.cpp make_operation.cpp runtime.cpp tensor_checks.cpp)
target_link_libraries(roundel_engine PUBLIC roundel_monitor PRIVATE xxhash)
