add_library(roundel_status STATIC supervisor.cpp)
target_link_libraries(roundel_status PUBLIC roundel_util)
