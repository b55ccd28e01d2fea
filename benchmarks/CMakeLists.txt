add_executable(simulate_protocol simulate_protocol.cpp)
target_link_libraries(simulate_protocol PRIVATE roundel_protocol roundel_json)

if(NOT ROUNDEL_SANITIZE)
  # The full range takes four times as long.
  add_test(NAME protocol_scaling COMMAND simulate_protocol --max-ranks 1024)
  set_tests_properties(protocol_scaling PROPERTIES TIMEOUT 600)
endif()
