#pragma once

#include "launcher/job/job.hpp"

// A *world* is one run of mpiexec. An elastic job has several, one after another.
namespace roundel::launcher {

/// For a world on `options.hosts`. `payload` is the function of roundel.run(), if any.
JobSpec make_job_spec(const Options& options, std::string payload);

/// What --dry-run shows.
std::string describe_world(const Options& options);

Outcome run_world(const Options& options, JobSpec spec, Terminal& terminal,
                  Observer* observer = nullptr);

}  // namespace roundel::launcher
