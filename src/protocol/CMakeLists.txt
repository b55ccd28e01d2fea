add_library(roundel_protocol STATIC describe.cpp inquest.cpp keys.cpp negotiator.cpp sequencer.cpp
            stall_report.cpp tally.cpp tree.cpp wire.cpp)
target_link_libraries(roundel_protocol PUBLIC roundel_util)
