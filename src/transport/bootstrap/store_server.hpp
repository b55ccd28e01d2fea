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
  /// The job's name: one word, which each rank must send when it connects.
  std::string job;
  RendezvousTimeouts times;
  /// Appended to the error message about missing ranks.
  std::string hint;
};

/// Serves the job on its own thread, until all ranks have left or the rendezvous has failed. It
/// closes `listener` before any rank learns that all have connected, so the program can then reuse
/// the port.
void start_store_server(Descriptor listener, StoreOptions options);

}  // namespace roundel::detail
