#include "transport/mpi/launchers.hpp"

#include <cstdlib>

#include "os/environment.hpp"
#include "os/slurm.hpp"
#include "status/run_id.hpp"
#include "transport/mpi/library/mpi.hpp"
#include "transport/mpi/pmi_descriptor.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

using Kind = Launch::Kind;

constexpr int kHighestPort = 65535;
// Lower than the ephemeral ports that the system assigns.
constexpr int kFirstSlurmPort = 20000;
constexpr int kSlurmPorts = 12007;
constexpr int kPortsForEachSlurmJob = 17;

bool is_set(const char* name) { return !variable(name).empty(); }

/// Other programs use some of these names too, so a value that is no number counts as unset.
int count_in(const char* name) {
  return static_cast<int>(std::strtol(variable(name).c_str(), nullptr, 10));
}

bool is_under_torchrun() {
  return is_set("TORCHELASTIC_RUN_ID") &&
         !variable("TORCHELASTIC_RUN_ID").starts_with(kRunIdPrefix);
}

bool has_torch_ranks() { return is_set("RANK") && count_in("WORLD_SIZE") > 1; }

Launch through_store(Rendezvous rendezvous) {
  if (rendezvous.size == 1) return {};
  return {Kind::Store, MpiFamily::Mpich, std::move(rendezvous)};
}

Rendezvous rendezvous_of(const char* rank_name, const char* size_name) {
  Rendezvous rendezvous{.rank = number_in(rank_name).value_or(-1),
                        .size = number_in(size_name).value_or(1),
                        .host = variable("MASTER_ADDR"),
                        .port = number_in("MASTER_PORT").value_or(0)};
  if (rendezvous.rank < 0 || rendezvous.rank >= rendezvous.size) {
    refuse("{}='{}' is not a rank: with {}={} there are 0 to {}", rank_name, variable(rank_name),
           size_name, rendezvous.size, rendezvous.size - 1);
  }
  if (is_set("MASTER_PORT") && (rendezvous.port < 1 || rendezvous.port > kHighestPort)) {
    refuse("MASTER_PORT={} is not a port: there are 1 to {}", rendezvous.port, kHighestPort);
  }
  return rendezvous;
}

Rendezvous from_torch_variables() {
  Rendezvous rendezvous = rendezvous_of("RANK", "WORLD_SIZE");
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
    if (is_set(name)) continue;
    refuse(
        "WORLD_SIZE is {}, but {} is not set, so the ranks cannot find each other. Set it, or "
        "start the job with roundelrun",
        rendezvous.size, name);
  }
  rendezvous.job = variable("TORCHELASTIC_RUN_ID");
  rendezvous.is_torch_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return rendezvous;
}

Rendezvous from_slurm_step() {
  Rendezvous rendezvous = rendezvous_of("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  rendezvous.job = fmt::format("{}.{}", variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"));
  if (rendezvous.host.empty()) {
    const std::vector<std::string> hosts = expand_slurm_hosts(variable("SLURM_STEP_NODELIST"));
    if (hosts.empty())
      refuse("srun has set no SLURM_STEP_NODELIST: set MASTER_ADDR to rank 0's host");
    rendezvous.host = hosts.size() == 1 ? "127.0.0.1" : hosts.front();
  }
  if (rendezvous.port == 0) {
    const auto job = static_cast<std::uint32_t>(count_in("SLURM_JOB_ID"));
    const auto step = static_cast<std::uint32_t>(count_in("SLURM_STEP_ID"));
    rendezvous.port =
        kFirstSlurmPort + static_cast<int>((job * kPortsForEachSlurmJob + step) % kSlurmPorts);
  }
  return rendezvous;
}

/// Detects a launcher that MPI finds through variables alone: Open MPI's, Cray's or srun's PMIx.
std::optional<Launch> other_mpi_launcher() {
  if (is_set("OMPI_COMM_WORLD_SIZE")) return Launch{Kind::OtherMpi, MpiFamily::OpenMpi};
  if (is_set("PMI_PORT") || (is_set("PMI_RANK") && !is_set("PMI_FD")))
    return Launch{Kind::OtherMpi, MpiFamily::Mpich};
  if (!is_set("PMIX_RANK")) return std::nullopt;
  // Few builds of MPICH support PMIx, so under srun MPICH uses Roundel's store instead.
  const bool needs_store =
      is_set("SLURM_STEP_NUM_TASKS") && chosen_mpi(std::nullopt).family == MpiFamily::Mpich;
  return needs_store ? std::nullopt : std::optional(Launch{Kind::OtherMpi});
}

}  // namespace

Launch detect_launch(const std::optional<Rendezvous>& offered) {
  const bool offers_several = offered && offered->size > 1;
  // A job of one rank may spawn the real ranks itself, as with torch.multiprocessing.spawn.
  if (offers_several && (count_in("PMI_SIZE") == 1 || count_in("OMPI_COMM_WORLD_SIZE") == 1))
    return through_store(*offered);
  // roundelrun sets WORLD_SIZE=1 for a single rank, so any other value was set by the program.
  if (count_in("ROUNDEL_SIZE") == 1 && count_in("PMI_SIZE") == 1 && has_torch_ranks())
    return through_store(from_torch_variables());
  if (has_pmi_descriptor()) return {Kind::PmiDescriptor, MpiFamily::Mpich};
  if (!is_under_torchrun()) {
    if (const std::optional<Launch> launch = other_mpi_launcher()) return *launch;
  }
  if (offers_several) return through_store(*offered);
  if (has_torch_ranks()) return through_store(from_torch_variables());
  if (is_under_torchrun()) return {};
  // Only Hydra sets this. It may itself have been started by srun, once on each host.
  if (is_set("MPI_LOCALRANKID")) {
    return count_in("PMI_SIZE") > 1 ? Launch{Kind::PmiDescriptor, MpiFamily::Mpich} : Launch{};
  }
  if (count_in("SLURM_STEP_NUM_TASKS") > 1) return through_store(from_slurm_step());
  return {};
}

void refuse_other_ranks(bool program_started_mpi) {
  constexpr const char* kOtherMpi =
      "the launcher belongs to another MPI. Start the job with roundelrun, or set ROUNDEL_MPI to "
      "the launcher's";
  constexpr const char* kStartedEarly =
      "MPI was started before init(), as importing mpi4py.MPI does, and cannot start under this "
      "launcher by itself. Call init() first";
  constexpr const char* kNoMpi =
      "it is no MPI launcher, as Horovod's own is not with Gloo. Start the job with roundelrun. If "
      "the processes are meant to train apart, unset that variable";
  const char* const no_store = program_started_mpi ? kStartedEarly : kOtherMpi;
  const bool has_rendezvous = is_set("RANK") || is_set("MASTER_ADDR");
  for (const auto& [name, remedy] :
       {std::pair{is_under_torchrun() ? "WORLD_SIZE" : "", no_store},
        {"PMI_SIZE", kOtherMpi},
        {"OMPI_COMM_WORLD_SIZE", kOtherMpi},
        {has_rendezvous ? "WORLD_SIZE" : "", is_set("RANK") ? no_store : "set RANK too"},
        {"HOROVOD_SIZE", kNoMpi},
        {"ROUNDEL_SIZE", kNoMpi},
        {"SLURM_STEP_NUM_TASKS", no_store}}) {
    if (!is_set(name)) continue;
    if (count_in(name) <= 1) return;
    fail(ErrorCode::System,
         "the launcher started {} ranks ({}), but MPI ({}) sees only this one: {}", count_in(name),
         name, chosen_mpi(std::nullopt).library.string(), remedy);
  }
}

}  // namespace roundel::detail
