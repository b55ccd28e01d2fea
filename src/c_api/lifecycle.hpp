#pragma once

#include <optional>

#include "roundel/roundel.hpp"
#include "transport/bootstrap/rendezvous.hpp"

namespace roundel::detail {

/// roundel::init(), for a program that has its own way to reach the other ranks.
ROUNDEL_API Engine init(const InitOptions& options, const std::optional<Rendezvous>& offered);

/// Makes an exit with status 0 fail only the operations that need this rank. The engine then goes
/// on until all ranks have exited, since it may carry their messages. The tensors of operations in
/// flight must live until then.
ROUNDEL_API void serve_others_at_exit();

/// Whether serve_others_at_exit() has been called.
ROUNDEL_API bool is_exiting();

/// Stops the engine and MPI as the exit handlers do, and then calls `_exit`.
[[noreturn]] ROUNDEL_API void stop_and_exit(int status);

}  // namespace roundel::detail
