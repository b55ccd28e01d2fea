#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/process/job_spec.hpp"
#include "status/status_event.hpp"

namespace roundel::launcher {

struct RootCause {
  int status;
  std::vector<std::string> lines;
  /// The host of the rank that failed first, if one is known.
  std::string host{};
};

/// Reads the ranks' status events to find whether the job has failed, and which rank failed first.
/// It has no I/O and no clock.
///
/// The first rank to exit is often not the cause: when one rank leaves, the others' operations
/// fail, and they may exit sooner. So each engine reports which rank made its operations fail, and
/// that rank is named.
class FailureTracker {
 public:
  /// Times count from the start of the job. A timeout of zero means never.
  FailureTracker(const JobSpec& spec, Time start_timeout);

  void take(const detail::StatusEvent& event, Time now);
  void tick(Time now);
  void take_end_of_mpiexec(int status);

  [[nodiscard]] bool has_failed() const { return failed_; }
  [[nodiscard]] bool all_have_started() const;
  [[nodiscard]] bool all_have_ended() const;
  /// Whether each rank is stopped, or has ended.
  [[nodiscard]] bool none_runs() const;
  /// Whether some rank is still running and not exiting cleanly, and so may yet report an error.
  [[nodiscard]] bool expects_error_reports() const;
  /// Whether the rank that failed first has shut down its engine but not yet reported its exit
  /// status.
  [[nodiscard]] bool expects_status() const;
  /// Call this only after a failure.
  [[nodiscard]] RootCause root_cause() const;

 private:
  enum class Mpi { Untouched, Starting, Running, Left };

  struct Rank {
    int host = 0;
    bool started = false;
    bool ended = false;
    Mpi mpi = Mpi::Untouched;
    Time last_heard{};
    int stopped_by = 0;
    Time stopped_for{};
    /// The exit status, which is known as soon as the rank begins to exit.
    std::optional<int> status;
    /// How it failed, where the exit status does not say.
    std::string fault;
    std::string reason;
    std::string stderr_tail;
    /// The rank that has made it fail, or -1.
    int blames = -1;
    /// Why its engine gave up.
    std::string engine_error;
    /// 1 for the first rank that showed a problem, 2 for the next, and so on; 0 for none.
    int failure_order = 0;
    bool failed = false;
  };

  void take_from_engine(Rank& rank, const detail::StatusEvent& event);
  void record_failure_order(Rank& rank);
  void fail(Rank& rank, std::string fault = {});
  [[nodiscard]] bool is_silent(const Rank& rank) const;
  [[nodiscard]] int first_failed_rank() const;
  [[nodiscard]] std::string cause_for(const Rank& rank) const;

  std::vector<HostInfo> hosts_;
  Time start_timeout_;
  Time peer_timeout_;
  Time heartbeat_period_;
  std::vector<Rank> ranks_;
  Time now_{};
  int failure_count_ = 0;
  int last_to_exit_ = -1;
  bool failed_ = false;
  /// Set if mpiexec ended before the ranks did.
  std::optional<int> mpiexec_status_;
};

}  // namespace roundel::launcher
