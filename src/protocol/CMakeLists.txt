add_library(roundel_protocol STATIC describe.cpp negotiator.cpp sequencer.cpp tally.cpp tree.cpp
            wire.cpp)
target_link_libraries(roundel_protocol PUBLIC roundel_core)
