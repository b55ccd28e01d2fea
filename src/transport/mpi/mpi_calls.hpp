#pragma once

#include <array>
#include <chrono>
#include <thread>

#include <mpi.h>

#include "util/fail.hpp"

namespace roundel::detail {

inline void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::System, "{} failed: {}", call, text.data());
}

inline bool test_mpi(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

/// MPI_Wait, without spinning on a core that the awaited rank may need. False if time ran out.
inline bool await_mpi(MPI_Request& request,
                      std::chrono::nanoseconds timeout = std::chrono::nanoseconds::max()) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!test_mpi(request)) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) return false;
    std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 8, 10ms));
  }
  return true;
}

}  // namespace roundel::detail
