// The store that rank 0 runs. Each rank sends the line "roundel-store-1 JOB RANK SIZE MACHINE", and
// gets "joined LOCAL_SIZE" once all have, or else "error TEXT". From then on the lines are PMI's,
// apart from the store's "lost RANK".
#pragma once

#include <string>
#include <string_view>

#include "transport/bootstrap/rendezvous_wait.hpp"

namespace roundel::detail {

constexpr std::string_view kStoreGreeting = "roundel-store-1";

struct StoreOptions {
  int size;
  /// The job's name: one word, which each rank must send when it joins.
  std::string job;
  JoinTimes times;
  /// Appended to the error message about missing ranks.
  std::string hint;
};

/// Serves the job on a thread of its own, until all ranks have left or the join has failed. It
/// closes `listener` before any rank learns that all have joined, so the program may use that port
/// next.
void start_store_server(Descriptor listener, StoreOptions options);

}  // namespace roundel::detail
