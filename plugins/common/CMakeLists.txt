add_library(roundel_request STATIC cuda_driver.cpp request.cpp)
target_include_directories(roundel_request PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(roundel_request PUBLIC roundel PRIVATE roundel_json ${CMAKE_DL_LIBS})
