#include "transport/mpi/mpi_start.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "os/dev_shm.hpp"
#include "os/environment.hpp"
#include "os/rank_descriptors.hpp"
#include "status/rank_marker.hpp"
#include "status/run_id.hpp"
#include "status/status_event.hpp"
#include "transport/bootstrap/pmi_relay.hpp"
#include "transport/bootstrap/store_client.hpp"
#include "transport/bootstrap/torch_rendezvous.hpp"
#include "transport/mpi/launchers.hpp"
#include "transport/mpi/library/network_variables.hpp"
#include "transport/mpi/pmi_descriptor.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// MPI would try to reach an outer launcher through these, or take this process for its parent.
void forget_mpi_launcher() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    for (const char* prefix : {"PMI_", "PMIX_", "MPI_LOCAL", "OMPI_COMM_WORLD_"}) {
      if (text.starts_with(prefix)) names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

StoreConnection connect_to_others(const Rendezvous& rendezvous, const Config& config) try {
  const RendezvousTimeouts times{config.rendezvous_timeout, config.stall_warning};
  return rendezvous.is_torch_store ? connect_to_torch_store(rendezvous, times, config.peer_timeout)
                                   : connect_to_store(rendezvous, times);
} catch (const Error& error) {
  if (!rendezvous.job.starts_with(kRunIdPrefix)) throw;
  fail(ErrorCode::System,
       "{}. If a wrapper starts only some ranks through subprocess, pass it close_fds=False",
       error.what());
}

void stand_in_for_launcher(const Rendezvous& rendezvous, const Config& config) {
  StoreConnection store = connect_to_others(rendezvous, config);
  fit_mpi_into_dev_shm(store.local_size);
  set_network_variables(store.local_size < rendezvous.size);
  forget_mpi_launcher();
  setenv("PMI_RANK", std::to_string(rendezvous.rank).c_str(), 1);
  setenv("PMI_SIZE", std::to_string(rendezvous.size).c_str(), 1);
  setenv("PMI_FD", std::to_string(start_pmi_relay(std::move(store.connection))).c_str(), 1);
}

Launch choose_launch(const std::optional<Rendezvous>& offered) {
  const std::optional<RankPlace> parent = parent_rank();
  if (parent && parent->processes > 1) refuse("{}", describe_child_of(*parent));
  Launch launch = detect_launch(offered);
  // A single rank's child inherits its launcher's variables, but must start MPI by itself.
  if (parent && (number_in("OMPI_COMM_WORLD_SIZE") == 1 || number_in("PMI_SIZE") == 1) &&
      launch.kind != Launch::Kind::Store)
    launch = {};
  return launch;
}

/// Whether only MPI_Init is left to do.
bool is_connected = false;

void connect_to_launcher(const Launch& launch, const Config& config) {
  switch (launch.kind) {
    case Launch::Kind::Alone:
      refuse_other_ranks(false);
      forget_mpi_launcher();
      break;
    case Launch::Kind::PmiDescriptor:
      fit_mpi_into_dev_shm(number_in("MPI_LOCALNRANKS").value_or(1));
      claim_pmi_descriptor();
      break;
    case Launch::Kind::OtherMpi: break;
    case Launch::Kind::Store: stand_in_for_launcher(launch.rendezvous, config); break;
  }
  is_connected = true;
}

Mpi& load_mpi_for(const Launch& launch) {
  allow_descriptors_for_rank(std::max({launch.rendezvous.size, number_in("PMI_SIZE").value_or(1),
                                       number_in("OMPI_COMM_WORLD_SIZE").value_or(1)}));
  Mpi& mpi = load_mpi(launch.family);
  claim_status_pipe();
  return mpi;
}

}  // namespace

Mpi& init_mpi(const Config& config, const std::optional<Rendezvous>& offered) {
  find_parent_rank();
  const Launch launch = is_connected ? Launch{} : choose_launch(offered);
  Mpi& mpi = load_mpi_for(launch);
  report_status(EventType::StartingMpi);
  if (!is_connected) connect_to_launcher(launch, config);
  mpi.init();
  mpi_has_started();
  return mpi;
}

void reconnect_for_mpi4py() {
  if (is_connected || variable("PMI_FD").empty() || has_pmi_descriptor() || mpi_is_running())
    return;
  const Launch launch = choose_launch(std::nullopt);
  load_mpi_for(launch);
  connect_to_launcher(launch, Config::from_environment());
  mpi_has_started();  // Should a rank die in MPI_Init, the launcher ends the others.
}

std::string describe_child_of(const RankPlace& parent) {
  return fmt::format(
      "this process is a child of rank {}, which has called init() already, and only the rank "
      "itself can communicate. Leave collectives to it. To run a child as a job of its own, start "
      "it with `roundelrun -np 1`",
      parent.rank);
}

std::filesystem::path mpi_for_mpi4py() {
  return library_for_mpi4py(chosen_mpi(detect_launch(std::nullopt).family).library);
}

}  // namespace roundel::detail
