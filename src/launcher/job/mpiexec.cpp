#include "launcher/job/mpiexec.hpp"

#include <cstdlib>

#include "launcher/cli/hosts.hpp"
#include "transport/mpi/library/installation.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using detail::fail;

const detail::MpiInstallation& mpi() {
  static const detail::MpiInstallation found = detail::find_mpi();
  return found;
}

bool is_open_mpi() { return mpi().family == detail::MpiFamily::OpenMpi; }

std::string find_mpiexec() {
  if (std::string chosen = variable("ROUNDEL_MPIEXEC"); !chosen.empty()) {
    if (is_runnable(chosen)) return chosen;
    fail(ErrorCode::System, "ROUNDEL_MPIEXEC='{}' is not an executable file", chosen);
  }
  if (!mpi().mpiexec.empty()) return mpi().mpiexec;
  if (is_runnable("mpiexec")) return "mpiexec";
  fail(ErrorCode::System,
       "cannot find mpiexec, beside {} or in PATH: install it, or set ROUNDEL_MPIEXEC",
       mpi().library.string());
}

/// These would garble or divert the shims' status events.
void refuse_output_options(const Words& arguments) {
  for (const std::string& word : arguments) {
    const std::size_t dashes = word.find_first_not_of('-');
    if (dashes == 0 || dashes == std::string::npos) continue;
    const std::string name = word.substr(dashes, word.find('=') - dashes);
    for (const char* other :
         {"l", "prepend-rank", "prepend-pattern", "outfile-pattern", "errfile-pattern", "outfile",
          "errfile", "tag-output", "timestamp-output", "output-filename", "output", "xml"}) {
      if (name != other) continue;
      detail::refuse(
          "--mpi-args cannot hold {}, since roundelrun handles the output: see "
          "--no-prefix, --prefix-output-with-timestamp and --output-filename",
          word);
    }
  }
}

// Ranks inherit the variables from the proxy, which on other hosts gets them from the job spec.
Words for_hydra(const std::string& shim, const std::string& hostfile, const std::string& address) {
  Words words{"-rmk", "user", "-launcher", "ssh",      "-launcher-exec",
              shim,   "-f",   hostfile,    "-genvnone"};
  if (!address.empty()) words.insert(words.end(), {"-localhost", address});
  return words;
}

/// From version 5 on, Open MPI buffers output until a newline, and status events have none.
bool holds_back_lines(const std::string& mpiexec) {
  constexpr std::string_view kBeforeNumber = "(Open MPI) ";
  const std::string version = output_of({mpiexec, "--version"}).value_or("");
  const std::size_t found = version.find(kBeforeNumber);
  return found != std::string::npos &&
         std::strtol(&version[found + kBeforeNumber.size()], nullptr, 10) >= 5;
}

// Open MPI's daemons must stay children of the shim, and must not start other daemons.
Words for_open_mpi(const std::filesystem::path& shim, const std::string& hostfile) {
  // Open MPI 5 assumes that its command starts at the first argument that equals the program. So
  // spell this path differently.
  const std::string agent = shim.parent_path() / "." / shim.filename();
  return {"--allow-run-as-root",
          "--leave-session-attached",
          "--hostfile",
          hostfile,
          "--map-by",
          "slot",
          "--bind-to",
          "none",
          "--mca",
          "ras",
          "^slurm",
          "--mca",
          "plm",
          "^slurm",
          "--mca",
          "plm_rsh_agent",
          agent,
          "--mca",
          "plm_rsh_no_tree_spawn",
          "1",
          "--mca",
          "plm_rsh_num_concurrent",
          "65536",
          "--mca",
          "routed",
          "direct"};
}

}  // namespace

std::string list_for_mpiexec(const std::vector<HostInfo>& hosts) {
  std::string list;
  for (const auto& [name, slots] : hosts) {
    list += fmt::format("{}{}{}\n", name, is_open_mpi() ? " slots=" : ":", slots);
  }
  return list;
}

Words mpiexec_command(const Options& options, const std::string& hostfile,
                      const std::string& address) {
  refuse_output_options(options.mpi_arguments);
  const std::string shim = shim_program();
  const int ranks = slots_of(options.hosts);
  Words command{find_mpiexec()};
  if (is_open_mpi() && holds_back_lines(command.front()))
    command.insert(command.end(), {"--output", ":raw"});
  for (const Words& words :
       {is_open_mpi() ? for_open_mpi(shim, hostfile) : for_hydra(shim, hostfile, address),
        options.mpi_arguments, Words{"-wdir", "/", "-n", std::to_string(ranks), shim, "rank"}}) {
    command.insert(command.end(), words.begin(), words.end());
  }
  return command;
}

void pass_mpi_to_ranks() {
  setenv(detail::kMpiVariable, mpi().library.c_str(), 1);
  setenv("MPI4PY_LIBMPI", detail::library_for_mpi4py(mpi().library).c_str(), 0);
}

void restrict_to_tcp() {
  setenv("UCX_TLS", "tcp,sm,self", 1);
  setenv("FI_PROVIDER", "tcp", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  if (!is_open_mpi()) return;
  setenv("OMPI_MCA_pml", "ob1", 1);
  setenv("OMPI_MCA_btl", "^openib,ofi,uct", 1);
}

}  // namespace roundel::launcher
