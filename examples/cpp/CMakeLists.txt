cmake_minimum_required(VERSION 3.25)
project(roundel_examples LANGUAGES C CXX)

if(NOT TARGET roundel::roundel)
  find_package(roundel 0.1 REQUIRED)
endif()

add_executable(fit_line fit_line.cpp)
target_link_libraries(fit_line PRIVATE roundel::roundel)

add_executable(sum_ranks sum_ranks.c)
target_link_libraries(sum_ranks PRIVATE roundel::roundel)
