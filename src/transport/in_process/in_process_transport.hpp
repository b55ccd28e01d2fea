#pragma once

#include <memory>
#include <vector>

#include "transport/transport.hpp"
#include "util/layout.hpp"

namespace roundel::detail {

/// One Transport for each rank of a job whose ranks are threads of this process. Like MPI, it reads
/// and writes a transfer's buffers late, so a buffer that is reused too early gives a wrong result.
std::vector<std::unique_ptr<Transport>> in_process_transports(const Layout& layout);

}  // namespace roundel::detail
