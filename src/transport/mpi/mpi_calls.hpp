#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "transport/bootstrap/pmi_relay.hpp"
#include "transport/mpi/library/mpi.hpp"
#include "util/fail.hpp"
#include "util/time.hpp"

namespace roundel::detail {

/// Like MPI_Wait, but does not spin on a core that the awaited rank may need. Returns false on
/// timeout. Throws if a rank is lost, since there may be no launcher to kill this one.
inline bool await_mpi_for(Mpi::Request request, Time timeout) {
  using namespace std::chrono_literals;
  const Time start = steady_time();
  while (!mpi().test(request)) {
    const Time waited = steady_time() - start;
    if (waited > timeout) return false;
    // Wait a little first: the lost rank may have done its part of this request before it ended.
    if (const auto rank = lost_rank(); rank && waited > 2s) {
      fail(ErrorCode::Shutdown, "rank {} has ended abruptly", *rank);
    }
    std::this_thread::sleep_for(std::min<Time>(waited / 8, 10ms));
  }
  return true;
}

inline void await_mpi(Mpi::Request request) { await_mpi_for(request, Time::max()); }

}  // namespace roundel::detail
