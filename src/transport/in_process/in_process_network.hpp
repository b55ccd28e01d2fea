#pragma once

#include <memory>
#include <vector>

#include "transport/network.hpp"
#include "util/layout.hpp"

namespace roundel::detail {

/// One Network for each rank of a job whose ranks are threads of this process. Like MPI, it reads
/// and writes a transfer's buffers late, so a buffer that is reused too early gives a wrong result.
std::vector<std::unique_ptr<Network>> in_process_networks(const Layout& layout);

}  // namespace roundel::detail
