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
#include "transport/mpi/mpi_calls.hpp"
#include "util/periodic_warning.hpp"
#include "util/process.hpp"

namespace roundel::detail {
namespace {

constexpr Time kTimeToReport = std::chrono::seconds(1);
constexpr Time kTimeToSettle = std::chrono::milliseconds(100);
constexpr Time kTimeToFinalize = std::chrono::seconds(30);

struct Session {
  void (*before_finalize)();
  ForkDetector process{};
  /// Set only if Roundel started MPI.
  MPI_Comm exit_comm = MPI_COMM_NULL;
  bool started_by_program = false;
  /// A communicator of all processes, for MPI_Finalize. Set only if they have been in one job.
  MPI_Comm closing_comm = MPI_COMM_NULL;
  bool has_drifted = false;
  Time warning_period{};
};

// Never destroyed, since exit handlers use it.
Session* session = nullptr;
std::atomic<bool> given_up{false};
std::atomic<bool> crosses_hosts{false};

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

struct ExitSync {
  /// Some rank that is exiting, or -1.
  int exiting;
  int anyone_stays;
  /// The most values that a process has kept for the comparison at exit.
  int most_values;
};

// Exit and init() share this allreduce, so neither blocks the other forever.
std::optional<ExitSync> sync_exit_or_init(bool exiting, Time timeout, int values = 0) {
  // MPI may write to it after a timeout.
  static ExitSync state;
  int rank = 0;
  MPI_Comm_rank(session->exit_comm, &rank);
  state = {exiting ? rank : -1, exiting ? 0 : 1, values};
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, &state, 3, MPI_INT, MPI_MAX, session->exit_comm, &request),
            "MPI_Iallreduce");
  return await_mpi(request, timeout) ? std::optional(state) : std::nullopt;
}

/// Sets `has_drifted` if mirrored variables differ.
void compare_final_values(std::vector<FinalValue> own, int most_values, MPI_Comm comm) {
  if (most_values == 0) return;
  int size = 0;
  MPI_Comm_size(comm, &size);
  own.resize(most_values);  // The padding's key matches no real value.
  std::vector<FinalValue> all(own.size() * size);
  const int bytes = most_values * static_cast<int>(sizeof(FinalValue));
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(
      MPI_Iallgather(own.data(), bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, comm, &request),
      "MPI_Iallgather");
  await_mpi(request);
  const std::string drift = describe_drift(all);
  if (drift.empty()) return;
  static_cast<void>(std::fprintf(stderr, "roundel: error: %s\n", drift.c_str()));
  report_status(EventType::ShutdownReason, 0, "raised HorovodInternalError: " + drift);
  session->has_drifted = true;
}

// A program that has started MPI also ends it, before the exit handler runs.
void compare_in_finalize() {
  const std::vector<FinalValue> values = kept_values();
  int most = static_cast<int>(values.size());
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(
      MPI_Iallreduce(MPI_IN_PLACE, &most, 1, MPI_INT, MPI_MAX, session->closing_comm, &request),
      "MPI_Iallreduce");
  await_mpi(request);
  compare_final_values(values, most, session->closing_comm);
}

// All ranks are exiting, so nothing is lost if MPI does not end in good order.
void finalize_or_exit(int status) {
  std::promise<void> finalized;
  const std::jthread watchdog([status, done = finalized.get_future()] {
    if (done.wait_for(kTimeToFinalize) == std::future_status::ready) return;
    static_cast<void>(
        std::fputs("roundel: warning: MPI_Finalize hangs, and is cut short\n", stderr));
    _exit(status);
  });
  MPI_Finalize();
  finalized.set_value();
}

// MPI_Finalize waits for all ranks. A failed rank must not call it, or the job would go on for as
// long as the others compute. It gives them a moment to report their errors, and lets the launcher
// end them.
void finish_at_exit(int status, void* /*argument*/) noexcept try {
  if (session->process.forked()) return;
  if (!is_finalized()) session->before_finalize();
  static_cast<void>(std::fflush(nullptr));
  if (status == 0 && session->has_drifted) _exit(1);
  if (is_finalized() || session->started_by_program) return;
  const bool supervised = report_status(EventType::Exiting, status & 0xff);
  // roundelrun waits for those reports itself, and MPI_Abort would cut them off.
  if (supervised && (given_up || status != 0)) return;
  if (given_up) {
    std::this_thread::sleep_for(kTimeToReport);
    // After a mere exit, Hydra would go on waiting for a stopped rank on another host.
    MPI_Abort(MPI_COMM_WORLD, status == 0 ? 1 : status);
  }
  const PeriodicWarning periodic_warning(session->warning_period,
                                         "at its exit for the other ranks to exit");
  const auto values = status == 0 ? kept_values() : std::vector<FinalValue>();
  const Time timeout = status == 0 ? Time::max() : kTimeToReport;
  while (const auto state = sync_exit_or_init(true, timeout, static_cast<int>(values.size()))) {
    if (state->anyone_stays != 0) continue;
    compare_final_values(values, state->most_values, session->exit_comm);
    MPI_Comm_free(&session->exit_comm);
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
  if (session->closing_comm != MPI_COMM_NULL) {
    int size = 0;
    MPI_Comm_size(session->closing_comm, &size);
    std::vector<MPI_Request> requests(2 * size, MPI_REQUEST_NULL);
    for (int peer = 0; peer < size; ++peer) {
      MPI_Irecv(nullptr, 0, MPI_BYTE, peer, 0, session->closing_comm, &requests[2 * peer]);
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, session->closing_comm, &requests[2 * peer + 1]);
    }
    for (MPI_Request& request : requests) await_mpi(request);
  }
  std::this_thread::sleep_for(kTimeToSettle);
}

void close_session() noexcept try {
  const bool has_all = session->closing_comm != MPI_COMM_NULL;
  if (has_all && session->started_by_program) compare_in_finalize();
  if (crosses_hosts) prepare_to_disconnect();
  if (has_all) MPI_Comm_free(&session->closing_comm);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "roundel: error at exit: %s\n", error.what()));
}

bool closes_over_ucx() {
  std::string version(MPI_MAX_LIBRARY_VERSION_STRING, 0);
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  return version.starts_with("MPICH") && version.find("ch4:ucx") != std::string::npos;
}

// MPI_Finalize deletes the attributes of MPI_COMM_SELF first, while MPI still works.
void watch_for_finalize() {
  const auto on_delete = [](MPI_Comm, int, void*, void*) -> int {
    if (session->process.forked()) return MPI_SUCCESS;
    session->before_finalize();
    report_status(EventType::LeftMpi);
    if (!given_up) close_session();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
            "MPI_Comm_create_keyval");
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
  MPI_Comm_free_keyval(&key);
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

// Under a foreign launcher each rank would believe it is alone, and train its own model.
void check_launcher() {
  constexpr const char* kOtherMpi =
      "the launcher belongs to another MPI than Roundel was built with. Start the job with "
      "roundelrun";
  constexpr const char* kNoPmi =
      "give srun --mpi=pmi2 for MPICH, or --mpi=pmix for Open MPI. If the tasks are meant to be "
      "separate jobs, unset that variable";
  constexpr const char* kTorchrun = "torchrun is no MPI launcher. Start the job with roundelrun";
  constexpr const char* kNoMpi =
      "it is no MPI launcher, as horovodrun is not with Gloo. Start the job with roundelrun. If "
      "the processes are meant to train apart, unset that variable";
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size > 1) return;
  // Others set WORLD_SIZE too.
  const bool under_torchrun = std::getenv("TORCHELASTIC_RUN_ID") != nullptr;
  const bool has_rendezvous =
      std::getenv("RANK") != nullptr && std::getenv("MASTER_ADDR") != nullptr;
  // The innermost launcher counts.
  for (const auto& [variable, remedy] : {std::pair{"PMI_SIZE", kOtherMpi},
                                         {"OMPI_COMM_WORLD_SIZE", kOtherMpi},
                                         {under_torchrun ? "WORLD_SIZE" : "", kTorchrun},
                                         {has_rendezvous ? "WORLD_SIZE" : "", kNoMpi},
                                         {"HOROVOD_SIZE", kNoMpi},
                                         {"ROUNDEL_SIZE", kNoMpi},
                                         {"SLURM_STEP_NUM_TASKS", kNoPmi}}) {
    const char* launched = std::getenv(variable);
    if (launched == nullptr) continue;
    if (std::strtol(launched, nullptr, 10) <= 1) return;
    fail(ErrorCode::System, "the launcher started {} ranks ({}), but MPI sees only this one: {}",
         launched, variable, remedy);
  }
}

}  // namespace

bool mpi_is_running() {
  int running = 0;
  MPI_Initialized(&running);
  return running != 0;
}

void start_mpi(void (*before_finalize)(), Time warning_period) {
  if (is_finalized()) fail(ErrorCode::System, "MPI has been finalized, and cannot start again");
  if (session != nullptr && session->process.forked()) {
    refuse("Roundel cannot start in a process that was forked from a rank");
  }
  if (session == nullptr) {
    MPI_Comm exit_comm = MPI_COMM_NULL;
    if (!mpi_is_running()) {
      report_status(EventType::StartingMpi);
      int level = 0;
      check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Comm_idup(MPI_COMM_WORLD, &exit_comm, &request), "MPI_Comm_idup");
      await_mpi(request);
      MPI_Comm_set_errhandler(exit_comm, MPI_ERRORS_RETURN);
      check_mpi(MPI_Ibarrier(exit_comm, &request), "MPI_Ibarrier");
      await_mpi(request);
      unlink_mpich_memory();
    }
    session = new Session{.before_finalize = before_finalize,
                          .exit_comm = exit_comm,
                          .started_by_program = exit_comm == MPI_COMM_NULL};
    watch_for_finalize();
    on_exit(finish_at_exit, nullptr);
  }
  session->warning_period = warning_period;
  report_status(EventType::InMpi);
  check_launcher();
}

void require_all_processes() {
  if (session->started_by_program) return;
  if (const int rank = sync_exit_or_init(false, Time::max()).value().exiting; rank >= 0) {
    report_status(EventType::PeerFailed, rank);
    fail(ErrorCode::Shutdown, "init() cannot complete: rank {} has exited", rank);
  }
}

void note_job(int ranks, bool spans_hosts) {
  const bool must_disconnect = spans_hosts && closes_over_ucx();
  if (must_disconnect) crosses_hosts = true;
  if (!must_disconnect && !session->started_by_program) return;
  int processes = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  if (ranks < processes || session->closing_comm != MPI_COMM_NULL) return;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(MPI_COMM_WORLD, &session->closing_comm, &request), "MPI_Comm_idup");
  await_mpi(request);
}

void give_up_on_mpi() { given_up = true; }

}  // namespace roundel::detail
