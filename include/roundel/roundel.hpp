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

/// Starts this process's engine, and reads the settings from the environment. Every rank of the job
/// must call it. Without a launcher the job has one rank.
/// @param options Which processes form the job. Ignored if the engine is already running.
/// @return The new engine, or the one that is already running.
/// @throws Error InvalidArgument for a bad option or setting, Shutdown if another rank has exited,
///   or System if MPI fails or does not match the launcher.
ROUNDEL_API Engine init(const InitOptions& options = {});

/// @return The running engine.
/// @throws Error NotInitialized before init() and after shutdown().
ROUNDEL_API Engine engine();

/// @return Whether init() has been called, and shutdown() has not been called since.
ROUNDEL_API bool is_initialized() noexcept;

/// Ends the job's engines: operations that not all ranks have submitted fail on every rank. It also
/// runs at exit. All ranks may call init() again afterwards.
/// @param reason Completes the other ranks' error, "shut down by rank N, which ...". An example is
///   "ran out of data".
ROUNDEL_API void shutdown(std::string_view reason = {});

/// @return The version of the library that is loaded.
ROUNDEL_API std::string_view version() noexcept;

}  // namespace roundel
