#include "launcher/cli/about.hpp"

#include <fmt/ranges.h>

namespace roundel::launcher {
namespace {

constexpr std::string_view kUsage = R"(usage: roundelrun -np N [OPTION ...] COMMAND [ARGUMENT ...]

Runs N copies of COMMAND as the ranks of one job. If one fails, the job ends and says which.

  roundelrun -np 4 python train.py                     on this machine
  roundelrun -np 8 -H a:4,b:4 python train.py          on two hosts, through ssh

Where:
  -np, --num-proc N             the number of ranks
  -H, --hosts HOST:SLOTS,...    hosts, filled in order (default: those that Slurm or
                                Kubeflow gives, or else this machine)
  --hostfile FILE               the same, as lines of `host`, `host:4` or `host slots=4`
  -p, --ssh-port PORT           for ssh, which also reads ~/.ssh/config
  -i, --ssh-identity-file FILE
  --network-interface LIST      names or blocks, such as eth0,ens3 or 10.1.0.0/16
  --tcp                         use TCP even where there is InfiniBand
  --mpi-args 'WORDS'            more options for mpiexec
  --start-timeout SECONDS       for all hosts to start their ranks (30)
  --grace-period SECONDS        from SIGTERM to SIGKILL when the job is ended (60 if
                                roundelrun gets SIGTERM, and otherwise 1)

Elastic jobs, which go on from their last commit after a failure (any of the first three):
  --min-np N                    the fewest ranks to go on with (-np)
  --host-discovery-script FILE  prints the hosts as lines of `host:4`; run each second
  --state-dir DIR               keep commits there, and not in memory; resume from there
  --job-name NAME               whose commits those are (the command)
  --max-np N                    the most ranks (all slots)
  --slots-per-host N            for a host that the script gives no number (1)
  --reset-limit N               the most failures to recover from (100, or 3 with no new commit)
  --elastic-timeout SECONDS     how long to wait for enough hosts (600)
  --blacklist-cooldown-range MIN MAX   seconds before a failed host is tried again (10 600)

Output:
  --no-prefix                   leave out the `[0]<stdout>:` before each line
  --prefix-output-with-timestamp
  --output-filename DIR         also write DIR/rank.N/stdout and stderr
  --summary                     end with a table of where each rank's time went
  --verbose                     show the plan, and all that mpiexec says

The engine:
  --as-horovod                  make `import horovod` give Roundel
  --config-file FILE            the settings below, as horovodrun's YAML; flags win
  --fusion-threshold-mb N       the largest fused batch (128)
  --timeline-filename FILE      write a trace that Perfetto opens
  --log-level LEVEL             trace, debug, info, warning (default), error or fatal
  --log-with-timestamp
  --no-stall-check              never warn of slow ranks
  --stall-check-warning-time-seconds N    (60)
  --stall-check-shutdown-time-seconds N   (0: never)

Instead of running:
  --dry-run                     show where the ranks would run, and with which settings
  -cb, --check-build            show the frameworks and back ends that are available
  -v, --version
  -h, --help

horovodrun's other flags (--gloo, --cycle-time-ms, --autotune, ...) are accepted, and have no effect.
)";

}  // namespace

std::string_view usage() { return kUsage; }

std::string describe_job(const Options& options, const Words& mpiexec) {
  std::string text = fmt::format("command: {}\ndirectory: {}\n", for_shell(options.command),
                                 std::filesystem::current_path().string());
  text += fmt::format("hosts from: {}\n", options.hosts_source);
  int first = 0;
  for (const auto& [name, slots] : options.hosts) {
    text += slots == 1 ? fmt::format("rank {}: {}\n", first, name)
                       : fmt::format("ranks {} to {}: {}\n", first, first + slots - 1, name);
    first += slots;
  }
  if (const ElasticOptions& elastic = options.elastic; elastic.is_on()) {
    text +=
        fmt::format("elastic: {} to {} ranks, with commits in {}\n", elastic.fewest_ranks,
                    elastic.most_ranks, elastic.state_dir.empty() ? "memory" : elastic.state_dir);
    if (!elastic.discovery.empty())
      text += fmt::format("discovery: {}\n", for_shell(elastic.discovery));
  }
  if (!options.ssh_options.empty())
    text += fmt::format("ssh: {}\n", for_shell(options.ssh_options));
  if (!options.interfaces.empty()) {
    text += fmt::format("interfaces: {}\n", fmt::join(options.interfaces, ", "));
  }
  for (const auto& [name, value] : options.settings) {
    text += fmt::format("setting: ROUNDEL_{}={}\n", name, for_shell({value}));
  }
  return text + fmt::format("launcher: {}\n", for_shell(mpiexec));
}

}  // namespace roundel::launcher
