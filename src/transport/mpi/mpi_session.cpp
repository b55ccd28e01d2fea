#include "transport/mpi/mpi_session.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "status/status_event.hpp"
#include "transport/mpi/exit_check.hpp"
#include "transport/mpi/launchers.hpp"
#include "transport/mpi/mpi_calls.hpp"
#include "transport/mpi/mpi_start.hpp"
#include "transport/mpi/pmi_descriptor.hpp"
#include "util/periodic_warning.hpp"
#include "util/process.hpp"

namespace roundel::detail {
namespace {

constexpr Time kTimeToReport = std::chrono::seconds(1);
constexpr Time kTimeToSettle = std::chrono::milliseconds(100);
constexpr Time kTimeToFinalize = std::chrono::seconds(30);

struct Session {
  void (*before_finalize)(int status);
  ForkDetector process{};
  /// Set only if Roundel started MPI.
  std::optional<Mpi::Comm> exit_comm{};
  /// A communicator of all processes, for MPI_Finalize. Set only if they have been in one job.
  std::optional<Mpi::Comm> closing_comm{};
  bool has_drifted = false;
  Time warning_period{};

  [[nodiscard]] bool started_by_program() const { return !exit_comm; }
};

// Never destroyed, since exit handlers use it.
Session* session = nullptr;
std::atomic<bool> given_up{false};
std::atomic<bool> crosses_hosts{false};

struct ExitSync {
  /// Some rank that is exiting, or -1.
  int exiting;
  int anyone_stays;
  /// The most values that a process has kept for the comparison at exit.
  int most_values;
};

// Exit and init() share this allreduce, so neither blocks the other forever.
std::optional<ExitSync> sync_exit_or_init(Mpi::Comm comm, bool exiting, Time timeout,
                                          int values = 0) {
  // MPI may write to it after a timeout.
  static ExitSync state;
  state = {exiting ? mpi().rank(comm) : -1, exiting ? 0 : 1, values};
  const Mpi::Request request = mpi().iallreduce(&state, 3, DType::Int32, Mpi::Op::Max, comm);
  return await_mpi_for(request, timeout) ? std::optional(state) : std::nullopt;
}

/// Sets `has_drifted` if mirrored variables differ.
void compare_final_values(std::vector<FinalValue> own, int most_values, Mpi::Comm comm) {
  if (most_values == 0) return;
  own.resize(most_values);  // The padding's key matches no real value.
  std::vector<FinalValue> all(own.size() * mpi().size(comm));
  const int bytes = most_values * static_cast<int>(sizeof(FinalValue));
  await_mpi(mpi().iallgather(own.data(), all.data(), bytes, comm));
  const std::string drift = describe_drift(all);
  if (drift.empty()) return;
  static_cast<void>(std::fprintf(stderr, "roundel: error: %s\n", drift.c_str()));
  report_status(EventType::ShutdownReason, 0, "raised HorovodInternalError: " + drift);
  session->has_drifted = true;
}

// If the program started MPI, it finalizes MPI before the exit handler runs. So compare during
// MPI_Finalize.
void compare_in_finalize(Mpi::Comm comm) {
  const std::vector<FinalValue> values = kept_values();
  int most = static_cast<int>(values.size());
  await_mpi(mpi().iallreduce(&most, 1, DType::Int32, Mpi::Op::Max, comm));
  compare_final_values(values, most, comm);
}

// All ranks are exiting, so nothing is lost if MPI does not finalize cleanly.
void finalize_or_exit(int status) {
  std::promise<void> finalized;
  const std::jthread watchdog([status, done = finalized.get_future()] {
    if (done.wait_for(kTimeToFinalize) == std::future_status::ready) return;
    static_cast<void>(
        std::fputs("roundel: warning: MPI_Finalize hangs, and is cut short\n", stderr));
    _exit(status);
  });
  mpi().finalize();
  finalized.set_value();
}

// MPI_Finalize waits for all ranks. A failed rank must not call it, or the job would go on for as
// long as the others compute. It gives them a moment to report their errors, and lets the launcher
// end them.
void finish_at_exit(int status, void* /*argument*/) noexcept try {
  if (session->process.forked()) return;
  if (!mpi().finalized()) session->before_finalize(status);
  static_cast<void>(std::fflush(nullptr));
  if (status == 0 && session->has_drifted) _exit(1);
  const std::optional<Mpi::Comm> comm = session->exit_comm;
  if (mpi().finalized() || !comm) return;
  const bool supervised = report_status(EventType::Exiting, status & 0xff);
  // roundelrun waits for those reports itself, and MPI_Abort would cut them off.
  if (supervised && (given_up || status != 0)) return;
  if (given_up) {
    std::this_thread::sleep_for(kTimeToReport);
    // Abort instead of exiting, or Hydra would keep waiting for a stopped rank on another host.
    mpi().abort(status == 0 ? 1 : status);
  }
  const PeriodicWarning periodic_warning(session->warning_period, kWaitAtExit);
  const auto values = status == 0 ? kept_values() : std::vector<FinalValue>();
  const Time timeout = status == 0 ? Time::max() : kTimeToReport;
  while (const auto state =
             sync_exit_or_init(*comm, true, timeout, static_cast<int>(values.size()))) {
    if (state->anyone_stays != 0) continue;
    compare_final_values(values, state->most_values, *comm);
    mpi().comm_free(*comm);
    const bool fails_now = status == 0 && session->has_drifted;
    finalize_or_exit(fails_now ? 1 : status);
    if (fails_now) _exit(1);
    return;
  }
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "roundel: error at exit: %s\n", error.what()));
}

// Over UCX's TCP, MPICH 4 disconnects by getting a reply from each rank that it has sent to, and
// then stops replying. So no rank may get its replies before the others have asked for theirs. To
// ensure that, every rank sends to every other, and then sleeps until none is still inside an
// earlier MPI call.
void prepare_to_disconnect() {
  if (const std::optional<Mpi::Comm> comm = session->closing_comm) {
    std::vector<Mpi::Request> requests;
    for (int peer = 0; peer < mpi().size(*comm); ++peer) {
      requests.push_back(mpi().irecv(nullptr, 0, peer, 0, *comm));
      requests.push_back(mpi().isend(nullptr, 0, peer, 0, *comm));
    }
    for (const Mpi::Request request : requests) await_mpi(request);
  }
  std::this_thread::sleep_for(kTimeToSettle);
}

void close_session() noexcept try {
  const std::optional<Mpi::Comm> all = session->closing_comm;
  if (all && session->started_by_program()) compare_in_finalize(*all);
  if (crosses_hosts) prepare_to_disconnect();
  if (all) mpi().comm_free(*all);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "roundel: error at exit: %s\n", error.what()));
}

bool closes_over_ucx() {
  const std::string version = mpi().library_version();
  return version.starts_with("MPICH") && version.find("ch4:ucx") != std::string::npos;
}

void in_finalize() {
  if (session->process.forked()) return;
  session->before_finalize(0);
  report_status(EventType::LeftMpi);
  if (!given_up) close_session();
}

// MPICH 5 removes its shared memory only in MPI_Finalize, which a killed job never reaches. Once
// all ranks have mapped it, nothing needs its name.
void unlink_mpich_memory() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::size_t path = line.find(" /dev/shm/mpich_shm_");
    if (path != std::string::npos) unlink(line.c_str() + path + 1);
  }
}

/// Returns the communicator for the exit.
Mpi::Comm start_own_mpi(const Config& config, const std::optional<Rendezvous>& offered) {
  Mpi& mpi = init_mpi(config, offered);
  const Mpi::Comm comm = mpi.comm_idup(mpi.world(), await_mpi);
  mpi.return_errors(comm);
  await_mpi(mpi.ibarrier(comm));
  unlink_mpich_memory();
  return comm;
}

}  // namespace

void start_mpi(void (*before_finalize)(int status), const Config& config,
               const std::optional<Rendezvous>& offered) {
  const bool was_started = mpi_is_running();
  if (was_started && load_mpi(std::nullopt).finalized())
    fail(ErrorCode::System, "MPI has been finalized, and cannot start again");
  if (session != nullptr && session->process.forked()) {
    refuse("Roundel cannot start in a process that was forked from a rank");
  }
  if (session == nullptr) {
    const auto exit_comm =
        was_started ? std::nullopt : std::optional(start_own_mpi(config, offered));
    session = new Session{.before_finalize = before_finalize, .exit_comm = exit_comm};
    mpi().call_in_finalize(in_finalize);
    on_exit(finish_at_exit, nullptr);
  }
  session->warning_period = config.stall_warning;
  report_status(EventType::InMpi);
  if (mpi().size(mpi().world()) == 1) refuse_other_ranks(session->started_by_program());
}

void require_all_processes() {
  const std::optional<Mpi::Comm> comm = session->exit_comm;
  if (!comm) return;
  if (const int rank = sync_exit_or_init(*comm, false, Time::max()).value().exiting; rank >= 0) {
    report_status(EventType::PeerFailed, rank);
    fail(ErrorCode::Shutdown, "init() cannot complete: rank {} has exited", rank);
  }
}

void note_job(int ranks, bool spans_hosts) {
  const bool must_disconnect = spans_hosts && closes_over_ucx();
  if (must_disconnect) crosses_hosts = true;
  if (!must_disconnect && !session->started_by_program()) return;
  if (ranks < mpi().size(mpi().world()) || session->closing_comm) return;
  session->closing_comm = mpi().comm_idup(mpi().world(), await_mpi);
}

void give_up_on_mpi() { given_up = true; }

void end_mpi_and_exit(int status) {
  const bool was_running = !mpi().finalized();
  finish_at_exit(status, nullptr);
  if (was_running && mpi().finalized()) finalize_pmi(kTimeToFinalize);
  _exit(status);
}

}  // namespace roundel::detail
