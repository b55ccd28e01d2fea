#pragma once

#include <memory>

#include "transport/mpi/library/mpi.hpp"

namespace roundel::detail {

/// Makes the calls of a loaded library, in whichever ABI it has. `library` is a handle for dlsym().
/// A process may do this only once.
std::unique_ptr<Mpi> bind_mpi(void* library);

}  // namespace roundel::detail
