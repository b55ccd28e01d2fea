# Apart from libroundel, so that tests can run it on any network.
add_library(roundel_engine STATIC driver.cpp engine.cpp executor.cpp movements.cpp process_set.cpp
            progress.cpp reductions.cpp registry.cpp request.cpp runtime.cpp tensor_checks.cpp
            device/card.cpp device/device_backend.cpp device/device_team.cpp device/plugin.cpp
            monitor/monitor.cpp monitor/pulse.cpp monitor/recorder.cpp monitor/survey.cpp
            monitor/timeline.cpp monitor/trace_file.cpp)
target_link_libraries(roundel_engine PUBLIC roundel_protocol roundel_collectives roundel_status
                      ${CMAKE_DL_LIBS})
