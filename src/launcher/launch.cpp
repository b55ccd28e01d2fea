#include "launcher/launch.hpp"

#include <cstdlib>
#include <iostream>

#include "launcher/cli/about.hpp"
#include "launcher/cli/misspelling.hpp"
#include "launcher/elastic/elastic.hpp"
#include "launcher/job/caller.hpp"
#include "launcher/job/mpiexec.hpp"
#include "launcher/job/world.hpp"
#include "launcher/process/descriptor_limits.hpp"
#include "status/parent_rank.hpp"
#include "util/config.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

/// The Python package ships a folder in which `horovod` is an alias for Roundel. This adds it to
/// PYTHONPATH.
void put_alias_on_python_path() {
  const auto folder = own_program().parent_path().parent_path() / "_aliases";
  if (!std::filesystem::is_directory(folder)) {
    detail::refuse("--as-horovod needs the roundelrun that comes with the Python package");
  }
  const std::string rest = variable("PYTHONPATH");
  setenv("PYTHONPATH", (folder.string() + (rest.empty() ? "" : ":") + rest).c_str(), 1);
}

void set_job_variables(const Options& options) {
  // Remove an outer launcher's variables, which would be mistaken for this one's.
  for (const char* name : {kPythonVariable, JobSpec::kElasticVariable, detail::kParentRankVariable,
                           detail::kSummaryVariable, "PMI_RANK", "PMI_SIZE", "PMI_FD",
                           "MPI_LOCALRANKID", "TORCHELASTIC_ERROR_FILE"}) {
    unsetenv(name);
  }
  // If RANK is set, these variables also come from an outer job. Otherwise the user has set them.
  if (!variable("RANK").empty()) {
    unsetenv("MASTER_ADDR");
    unsetenv("MASTER_PORT");
  }
  for (const auto& [name, value] : options.settings) publish(name, value);
  if (options.output.summary) setenv(detail::kSummaryVariable, "1", 1);
  if (options.as_horovod) put_alias_on_python_path();
  pass_mpi_to_ranks();
  if (options.tcp_only) restrict_to_tcp();
  // The ranks write to pipes, so Python would hold their output back until they end.
  setenv("PYTHONUNBUFFERED", "1", 0);
}

}  // namespace

int launch(const Options& options) {
  const std::string payload = payload_from_caller();
  set_job_variables(options);
  const auto config = detail::Config::from_environment();  // It refuses bad values.
  if (config.log_level <= detail::LogLevel::Warning) warn_of_misspelt_settings();
  if (options.action == Options::Action::DryRun) {
    std::cout << describe_world(options);
    return 0;
  }
  allow_descriptors_for_mpiexec(options.hosts);
  Terminal terminal(options.output);
  return terminal.conclude(options.elastic.is_on()
                               ? run_elastic(options, payload, terminal)
                               : run_world(options, make_job_spec(options, payload), terminal));
}

}  // namespace roundel::launcher
