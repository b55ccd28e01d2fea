# Separate from libroundel, so that tests can run it on any transport.
add_library(roundel_engine STATIC copy_collectives.cpp device_backend.cpp driver.cpp engine.cpp
            executor.cpp progress.cpp reduce_collectives.cpp request.cpp runtime.cpp
            tensor_checks.cpp device/device_context.cpp device/device_group.cpp device/plugin.cpp
            monitor/heartbeat.cpp monitor/monitor.cpp monitor/pending_ops.cpp monitor/recorder.cpp
            monitor/timeline.cpp monitor/trace_file.cpp operations/process_set.cpp
            operations/registry.cpp)
target_link_libraries(roundel_engine PUBLIC roundel_protocol roundel_collectives roundel_status
                      ${CMAKE_DL_LIBS})
