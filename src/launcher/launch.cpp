#include "launcher/launch.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <sstream>

#include "core/config.hpp"
#include "core/fail.hpp"
#include "launcher/about.hpp"
#include "launcher/caller.hpp"
#include "launcher/interfaces.hpp"
#include "launcher/job.hpp"
#include "launcher/mpiexec.hpp"

namespace roundel::launcher {
namespace {

/// The Python package has a folder beside this program's, in which `horovod` is an alias for it.
void put_alias_on_python_path() {
  const auto folder = own_program().parent_path().parent_path() / "_aliases";
  if (!std::filesystem::is_directory(folder)) {
    detail::refuse("--as-horovod needs the roundelrun that comes with the Python package");
  }
  const std::string rest = variable("PYTHONPATH");
  setenv("PYTHONPATH", (folder.string() + (rest.empty() ? "" : ":") + rest).c_str(), 1);
}

void set_job_variables(const Options& options) {
  // An outer launcher's would be taken for this one's.
  for (const char* name : {kPythonVariable, "PMI_RANK", "PMI_SIZE", "PMI_FD", "MPI_LOCALRANKID"}) {
    unsetenv(name);
  }
  for (const auto& [name, value] : options.settings) publish(name, value);
  if (options.as_horovod) put_alias_on_python_path();
  if (options.tcp_only) restrict_to_tcp();
  // The ranks write to pipes, so Python would hold their output back until they end.
  setenv("PYTHONUNBUFFERED", "1", 0);
}

/// All but those that describe this machine, or this login to it.
Words variables_for_other_hosts() {
  Words entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto own = {
        "SSH_",        "XDG_SESSION_", "XDG_RUNTIME_DIR=", "DBUS_SESSION_BUS_ADDRESS=", "DISPLAY=",
        "XAUTHORITY=", "HOSTNAME=",    "KRB5CCNAME=",      "SLURMD_NODENAME="};
    const auto starts = [&](const char* start) { return text.starts_with(start); };
    if (text.find('=') != std::string_view::npos && std::none_of(own.begin(), own.end(), starts)) {
      entries.emplace_back(text);
    }
  }
  return entries;
}

/// The name may be an alias in ssh's configuration.
std::optional<Route> route_for_ssh(const std::string& host) {
  if (auto route = route_to(host)) return route;
  if (!is_runnable("ssh")) return std::nullopt;
  std::istringstream settings(output_of({"ssh", "-G", "--", host}).value_or(""));
  for (std::string key, value; settings >> key && std::getline(settings >> std::ws, value);) {
    if (key == "hostname" && value != host) return route_to(value);
  }
  return std::nullopt;
}

/// Hydra would give its proxies this host's name, which other hosts often cannot resolve.
std::string address_for_proxies(const Options& options) {
  bool all_here = true;
  std::string address;
  for (auto host = options.hosts.begin(); host != options.hosts.end() && address.empty(); ++host) {
    const std::optional<Route> route = route_for_ssh(host->name);
    all_here &= route && route->stays_here;
    if (route && !route->stays_here) address = route->source;
    if (!route) break;  // Each such name may cost the resolver's timeout.
  }
  if (all_here) return "127.0.0.1";
  for (const Interface& interface : own_interfaces()) {
    if (interface.is_ipv4() && interface.is_among(options.interfaces)) return interface.address;
  }
  return address;
}

}  // namespace

int launch(const Options& options) {
  const std::string payload = payload_from_caller();
  set_job_variables(options);
  const auto config = detail::Config::from_environment();
  const Descriptor hostfile = Descriptor::in_memory(list_for_mpiexec(options.hosts));
  const bool dry = options.request == Options::Request::DryRun;
  const Words mpiexec =
      mpiexec_command(options, dry ? "HOSTFILE" : hostfile.path(), address_for_proxies(options));
  if (dry || options.verbose) (dry ? std::cout : std::cerr) << describe_job(options, mpiexec);
  if (dry) return 0;

  Plan plan;
  plan.hosts = options.hosts;
  plan.command = options.command;
  // This keeps the symbolic links in the path, as other hosts may have it only by those.
  const std::unique_ptr<char, void (*)(void*)> directory(get_current_dir_name(), std::free);
  if (!directory) fail_with_errno("cannot find the working directory");
  plan.directory = directory.get();
  plan.environment = variables_for_other_hosts();
  plan.interfaces = options.interfaces;
  plan.ssh_options = options.ssh_options;
  plan.peer_timeout_ns = config.peer_timeout.count();
  plan.payload = payload;
  const Descriptor shared = Descriptor::in_memory(plan.encode());
  setenv(Plan::kVariable, shared.path().c_str(), 1);
  return run_job(options, plan, mpiexec, config.start_timeout);
}

}  // namespace roundel::launcher
