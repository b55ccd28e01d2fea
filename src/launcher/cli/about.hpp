#pragma once

#include <string>
#include <string_view>

#include "launcher/cli/options.hpp"

// The text that roundelrun prints instead of running a job.
namespace roundel::launcher {

/// The Python package's command sets this to its interpreter.
constexpr const char* kPythonVariable = "ROUNDEL_INTERNAL_PYTHON";

std::string_view usage();

/// Uses Horovod's layout, since scripts search it for lines such as "[X] NCCL".
std::string describe_build();

std::string describe_job(const Options& options, const Words& mpiexec);

}  // namespace roundel::launcher
