#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/options.hpp"

namespace roundel::launcher {

/// The first argument with which mpiexec starts this program again, as each rank. Not for users.
constexpr std::string_view kRankMode = "--internal-rank";

/// Gives the job's exit status.
int run_job(const Options& options);

/// Becomes the user's command. `arguments` are those that follow kRankMode.
[[noreturn]] void start_rank(std::vector<std::string> arguments);

}  // namespace roundel::launcher
