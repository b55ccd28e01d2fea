#include "launcher/job/world.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "launcher/cli/about.hpp"
#include "launcher/cli/hosts.hpp"
#include "launcher/cli/scheduler.hpp"
#include "launcher/job/mpiexec.hpp"
#include "launcher/process/descriptor_limits.hpp"
#include "launcher/process/rendezvous.hpp"
#include "launcher/process/ssh.hpp"
#include "os/random_word.hpp"
#include "status/run_id.hpp"
#include "util/config.hpp"

namespace roundel::launcher {
namespace {

/// All variables except those that describe this machine or this login.
Words variables_for_other_hosts() {
  Words entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto own = {
        "SSH_",        "XDG_SESSION_", "XDG_RUNTIME_DIR=", "DBUS_SESSION_BUS_ADDRESS=", "DISPLAY=",
        "XAUTHORITY=", "HOSTNAME=",    "KRB5CCNAME=",      "SLURMD_NODENAME="};
    const auto starts = [&](const char* start) { return text.starts_with(start); };
    const std::size_t equals = text.find('=');
    if (equals == std::string_view::npos || std::any_of(own.begin(), own.end(), starts)) continue;
    if (is_schedulers_gpu_list(text.substr(0, equals), *entry + equals + 1)) continue;
    entries.emplace_back(text);
  }
  return entries;
}

/// Hydra would give its proxies this host's name, which other hosts often cannot resolve.
std::string address_for_proxies(const Options& options) {
  bool all_here = true;
  std::string address;
  for (auto host = options.hosts.begin(); host != options.hosts.end() && address.empty(); ++host) {
    const std::optional<detail::Route> route = route_for_ssh(host->name);
    all_here &= route && route->stays_here;
    if (route && !route->stays_here) address = route->source;
    if (!route) break;  // Each unresolvable name may cost a DNS timeout.
  }
  if (all_here) return "127.0.0.1";
  const std::string chosen = own_address_among(options.interfaces);
  return chosen.empty() ? address : chosen;
}

}  // namespace

JobSpec make_job_spec(const Options& options, std::string payload) {
  JobSpec spec;
  spec.hosts = options.hosts;
  spec.command = options.command;
  // Keep symbolic links unresolved, since the resolved path may not exist on other hosts.
  const std::unique_ptr<char, void (*)(void*)> directory(get_current_dir_name(), std::free);
  if (!directory) fail_with_errno("cannot find the working directory");
  spec.directory = directory.get();
  spec.environment = variables_for_other_hosts();
  spec.interfaces = options.interfaces;
  spec.ssh_options = options.ssh_options;
  spec.peer_timeout_ns = detail::Config::from_environment().peer_timeout.count();
  spec.payload = std::move(payload);
  spec.run_id = detail::kRunIdPrefix + detail::random_word();
  spec.master_address = variable("MASTER_ADDR");
  spec.master_port = variable("MASTER_PORT");
  return spec;
}

std::string describe_world(const Options& options) {
  Options first = options;
  if (options.elastic.is_on())
    first.hosts = fill(first.hosts, std::min(slots_of(first.hosts), options.elastic.most_ranks));
  return describe_job(first, mpiexec_command(first, "HOSTFILE", address_for_proxies(first)));
}

Outcome run_world(const Options& options, JobSpec spec, Terminal& terminal, Observer* observer) {
  allow_descriptors_for_mpiexec(options.hosts);
  const Descriptor hostfile = Descriptor::in_memory(list_for_mpiexec(options.hosts));
  const std::string address = address_for_proxies(options);
  const Words mpiexec = mpiexec_command(options, hostfile.path(), address);
  if (options.verbose) std::cerr << describe_job(options, mpiexec);
  const Descriptor rendezvous_file = Descriptor::in_memory("");
  spec.rendezvous_file = rendezvous_file.path();
  const Descriptor reserved_port =
      is_this_machine(spec.hosts.front().name) ? choose_rendezvous(spec, address) : Descriptor();
  const Descriptor shared = Descriptor::in_memory(spec.encode());
  setenv(JobSpec::kVariable, shared.path().c_str(), 1);
  return run_job(options, spec, mpiexec, terminal, observer);
}

}  // namespace roundel::launcher
