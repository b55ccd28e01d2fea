#pragma once

#include <optional>

#include "roundel/roundel.hpp"
#include "transport/bootstrap/rendezvous.hpp"

namespace roundel::detail {

/// roundel::init(), for a program that has its own way to reach the other ranks.
ROUNDEL_API Engine init(const InitOptions& options, const std::optional<Rendezvous>& offered);

/// Says that this rank will submit nothing more. Unlike shutdown(), it fails only the operations
/// that need this rank. The engine goes on, since it may carry the other ranks' messages.
/// Returns whether no operation is in flight, so that the engine needs none of the caller's memory.
ROUNDEL_API bool start_exit();

/// Stops the engine, and runs when the process exits. After start_exit(), a `status` of 0 first
/// waits until all ranks have exited. A rank that has failed must not, or the job would go on.
ROUNDEL_API void finish_exit(int status);

}  // namespace roundel::detail
