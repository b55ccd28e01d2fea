# Apart from libroundel, so that tests can run it on any network.
add_library(roundel_engine STATIC driver.cpp engine.cpp executor.cpp copy_collectives.cpp process_set.cpp
            progress.cpp reduce_collectives.cpp registry.cpp request.cpp runtime.cpp tensor_checks.cpp
            device/device_context.cpp device/device_backend.cpp device/device_group.cpp device/plugin.cpp
            monitor/monitor.cpp monitor/heartbeat.cpp monitor/recorder.cpp monitor/pending_ops.cpp
            monitor/timeline.cpp monitor/trace_file.cpp)
target_link_libraries(roundel_engine PUBLIC roundel_protocol roundel_collectives roundel_status
                      ${CMAKE_DL_LIBS})
