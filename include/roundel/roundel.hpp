// The C++ API. Failures are thrown as roundel::Error.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "roundel/engine.hpp"
#include "roundel/error.hpp"
#include "roundel/export.h"
#include "roundel/tensor.hpp"

namespace roundel {

/// Which processes form the job. By default, all that the launcher started.
struct InitOptions {
  /// Ranks of the launcher, or of `mpi_comm`. They are numbered anew from 0, in this order.
  std::vector<int> ranks{};
  /// A communicator of the program's, as `MPI_Comm_c2f` gives it.
  std::optional<int> mpi_comm{};
};

/// Starts this process's engine, or returns the running one. Every rank of the job must call it;
/// without a launcher the job has one rank. Settings are read from the environment here.
ROUNDEL_API Engine init(const InitOptions& options = {});

/// The running engine. Throws before init() and after shutdown().
ROUNDEL_API Engine engine();

ROUNDEL_API bool is_initialized() noexcept;

/// Ends the job's engines: operations that not all ranks have submitted fail on every rank. Also
/// runs at exit. All ranks may call init() again afterwards.
/// The other ranks' errors say "shut down by rank N, which" and then `reason`, such as "ran dry".
ROUNDEL_API void shutdown(std::string_view reason = {});

ROUNDEL_API std::string_view version() noexcept;

}  // namespace roundel
