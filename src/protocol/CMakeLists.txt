add_library(roundel_protocol STATIC describe.cpp stall_inspector.cpp keys.cpp negotiator.cpp
            sequencer.cpp stall_report.cpp request_table.cpp tree.cpp wire.cpp)
target_link_libraries(roundel_protocol PUBLIC roundel_util)
