add_library(roundel_status STATIC parent_rank.cpp rank_marker.cpp status_event.cpp)
target_link_libraries(roundel_status PUBLIC roundel_os)
