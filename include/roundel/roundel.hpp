// The C++ API. Failures are thrown as roundel::Error.
#pragma once

#include <string_view>

#include "roundel/engine.hpp"
#include "roundel/error.hpp"
#include "roundel/export.h"
#include "roundel/tensor.hpp"

namespace roundel {

/// Starts this process's engine, or returns the running one. Every rank of the job must call it;
/// without a launcher the job has one rank. Settings are read from the environment here.
ROUNDEL_API Engine init();

/// The running engine. Throws before init() and after shutdown().
ROUNDEL_API Engine engine();

ROUNDEL_API bool is_initialized() noexcept;

/// Ends the job's engines: operations that not all ranks have submitted fail on every rank. Also
/// runs at exit. All ranks may call init() again afterwards.
ROUNDEL_API void shutdown();

ROUNDEL_API std::string_view version() noexcept;

}  // namespace roundel
