#include "launcher/job/failure_tracker.hpp"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <tuple>

#include <boost/algorithm/string/trim.hpp>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::EventType;
using detail::format_time;

constexpr std::size_t kTailLength = 400;

std::string describe_signal(int number) {
  return fmt::format("signal {} ({})", number, strsignal(number));
}

std::string describe_silence(Time time) {
  return fmt::format("has been silent for {}: its host is down or cut off, or its shim was killed",
                     format_time(time));
}

/// A heading and its list become "heading: first; second".
std::string on_one_line(const std::string& text) {
  std::istringstream lines(text);
  std::string joined;
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (!joined.empty()) joined += joined.ends_with(':') ? " " : "; ";
    joined += boost::trim_right_copy(line);
  }
  return joined;
}

}  // namespace

FailureTracker::FailureTracker(const JobSpec& spec, Time start_timeout)
    : hosts_(spec.hosts),
      start_timeout_(start_timeout),
      peer_timeout_(spec.peer_timeout()),
      heartbeat_period_(spec.heartbeat_period()) {
  for (const int host : spec.host_of_ranks()) ranks_.emplace_back().host = host;
}

void FailureTracker::take(const detail::StatusEvent& event, Time now) {
  Rank& rank = ranks_.at(event.rank);
  rank.last_heard = now;
  switch (event.type) {
    case EventType::Started: rank.started = true; return;
    case EventType::Stopped:
      rank.stopped_by = event.value;
      rank.stopped_for = 0s;
      return;
    case EventType::Stderr:
      rank.stderr_tail += event.text;
      rank.stderr_tail.erase(0, std::max(rank.stderr_tail.size(), kTailLength) - kTailLength);
      return;
    case EventType::Exited:
      rank.ended = true;
      rank.status = event.value;
      last_to_exit_ = event.rank;
      if (event.value != 0) return fail(rank);
      if (rank.mpi == Mpi::Running)
        fail(rank, "exited with status 0 in the middle of the job, without ending MPI");
      return;
    case EventType::Killed:
      rank.ended = true;
      rank.status = kSignalled + event.value;
      return fail(rank,
                  fmt::format("was killed by {}{}", describe_signal(event.value),
                              event.value == SIGKILL ? ", by someone or for lack of memory" : ""));
    case EventType::HostFailed:
      // The event is about the whole host, whose first rank may already have exited normally.
      for (Rank& other : ranks_) {
        if (&other < &rank || other.host != rank.host || other.ended) continue;
        other.ended = true;
        other.status = event.value;
        return fail(
            other, other.started ? fmt::format("lost its host, which {}", event.text) : event.text);
      }
      return;
    default: return take_from_engine(rank, event);
  }
}

void FailureTracker::take_from_engine(Rank& rank, const detail::StatusEvent& event) {
  const int named = event.value >= 0 && event.value < std::ssize(ranks_) ? event.value : -1;
  switch (event.type) {
    case EventType::StartingMpi: rank.mpi = Mpi::Starting; return;
    case EventType::LeftMpi: rank.mpi = Mpi::Left; return;
    case EventType::InMpi:
      rank.mpi = Mpi::Running;
      // The rank has started an engine again, so it has recovered from any earlier error.
      if (failed_) return;
      rank.blames = -1;
      rank.failure_order = 0;
      return;
    case EventType::ShutdownReason: rank.reason = event.text; return record_failure_order(rank);
    case EventType::Exiting:
      rank.status = event.value;
      if (event.value != 0) fail(rank);
      return;
    case EventType::PeerFailed:
      if (named < 0 || named == event.rank) return;
      rank.blames = named;
      return record_failure_order(ranks_[named]);
    case EventType::Lost:
      rank.blames = named < 0 ? event.rank : named;
      rank.engine_error = event.text;
      record_failure_order(ranks_[rank.blames]);
      return fail(rank);
    default: return;
  }
}

void FailureTracker::tick(Time now) {
  const Time elapsed = now - std::exchange(now_, now);
  const auto any = [&](auto holds) { return std::any_of(ranks_.begin(), ranks_.end(), holds); };
  const bool one_starts_mpi = any([](const Rank& rank) { return rank.mpi == Mpi::Starting; });
  // If all ranks are stopped, the whole job is suspended and no rank has failed.
  const bool one_runs = any([](const Rank& rank) { return rank.stopped_by == 0; });
  for (Rank& rank : ranks_) {
    if (rank.stopped_by != 0 && one_runs) rank.stopped_for += elapsed;
    if (rank.failed) continue;
    if (rank.ended) {
      if (one_starts_mpi && rank.mpi == Mpi::Untouched) {
        fail(rank, "exited with status 0 without calling init(), in which other ranks wait for it");
      }
    } else if (!rank.started) {
      if (start_timeout_ > 0s && now > start_timeout_) {
        fail(rank, fmt::format("did not start within {} (--start-timeout): ssh gets no answer from "
                               "the host, or the host cannot connect back to this one",
                               format_time(start_timeout_)));
      }
    } else if (peer_timeout_ > 0s &&
               std::max(now - rank.last_heard, rank.stopped_for) > peer_timeout_) {
      fail(rank);
    }
  }
}

void FailureTracker::take_end_of_mpiexec(int status) {
  if (failed_ || all_have_ended()) return;
  failed_ = true;
  // The program started MPI itself and one rank exited, so Hydra (MPICH's launcher) killed the
  // others.
  if (status == 0 && last_to_exit_ >= 0) {
    return fail(ranks_[last_to_exit_],
                "exited with status 0, and mpiexec then ended the other ranks");
  }
  mpiexec_status_ = status;
}

bool FailureTracker::all_have_started() const {
  return std::all_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) { return rank.started; });
}

bool FailureTracker::all_have_ended() const {
  return std::all_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) { return rank.ended; });
}

bool FailureTracker::none_runs() const {
  return std::all_of(ranks_.begin(), ranks_.end(),
                     [](const Rank& rank) { return rank.ended || rank.stopped_by != 0; });
}

bool FailureTracker::expects_error_reports() const {
  return std::any_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) {
    return rank.started && !rank.ended && rank.status != 0 && rank.stopped_by == 0;
  });
}

bool FailureTracker::expects_status() const {
  const int named = first_failed_rank();
  if (named < 0 || ranks_[named].status || ranks_[named].failed) return false;
  return std::all_of(ranks_.begin(), ranks_.end(),
                     [](const Rank& rank) { return rank.engine_error.empty(); });
}

void FailureTracker::record_failure_order(Rank& rank) {
  if (rank.failure_order == 0) rank.failure_order = ++failure_count_;
}

void FailureTracker::fail(Rank& rank, std::string fault) {
  failed_ = rank.failed = true;
  if (rank.fault.empty()) rank.fault = std::move(fault);
  record_failure_order(rank);
}

bool FailureTracker::is_silent(const Rank& rank) const {
  return !rank.ended && now_ - rank.last_heard > 4 * heartbeat_period_;
}

int FailureTracker::first_failed_rank() const {
  std::vector<int> blame_counts(ranks_.size());
  for (const Rank& rank : ranks_) {
    if (rank.failed && rank.blames >= 0) ++blame_counts[rank.blames];
  }
  // Prefer a rank that blames no other. If every rank blames another, as when a link breaks, choose
  // the most blamed.
  const auto order = [&](int index) {
    const bool blames = ranks_[index].blames >= 0;
    return std::tuple(blames, blames ? -blame_counts[index] : 0, ranks_[index].failure_order);
  };
  // MPI may drop a connection before the peer timeout, without saying which rank it led to.
  const bool is_broken = std::any_of(ranks_.begin(), ranks_.end(),
                                     [](const Rank& rank) { return !rank.engine_error.empty(); });
  int first = -1;
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    const Rank& rank = ranks_[index];
    if (!rank.failed && blame_counts[index] == 0 && !(is_broken && is_silent(rank))) continue;
    if (first < 0 || order(index) < order(first)) first = index;
  }
  // Report a lost host by its first rank, since the order in which its ranks fell silent is
  // arbitrary.
  while (first > 0 && ranks_[first].fault.empty() && ranks_[first - 1].host == ranks_[first].host &&
         is_silent(ranks_[first]) && ranks_[first - 1].started && is_silent(ranks_[first - 1])) {
    --first;
  }
  return first;
}

std::string FailureTracker::cause_for(const Rank& rank) const {
  if (!rank.fault.empty() && rank.engine_error.empty()) return rank.fault;
  if (rank.stopped_by != 0) {
    return fmt::format("was stopped by {}, and stayed so", describe_signal(rank.stopped_by));
  }
  if (is_silent(rank)) return describe_silence(now_ - rank.last_heard);
  for (const Rank& other : ranks_) {
    if (!other.engine_error.empty() && &ranks_[other.blames] == &rank)
      return "was lost: " + other.engine_error;
  }
  if (!rank.reason.empty()) return rank.reason;
  if (rank.status.value_or(0) != 0) return fmt::format("exited with status {}", *rank.status);
  return fmt::format("{} while other ranks still communicated",
                     rank.status ? "exited with status 0" : "called shutdown()");
}

RootCause FailureTracker::root_cause() const {
  if (mpiexec_status_) {
    return {std::max(*mpiexec_status_, 1),
            {fmt::format("mpiexec ended with status {} {}", *mpiexec_status_,
                         all_have_started()
                             ? "while ranks were running: one called MPI_Abort, or a process of "
                               "the launcher was killed"
                             : "before all ranks had started; its own words are above")}};
  }
  const int index = first_failed_rank();
  const Rank& rank = ranks_[index];
  const std::string cause = on_one_line(cause_for(rank));
  RootCause root_cause{std::max(rank.status.value_or(1), 1), {}, hosts_[rank.host].name};
  const std::string tail = boost::trim_copy(rank.stderr_tail);
  if (cause.starts_with("exited") && rank.status != 0 && !tail.empty()) {
    root_cause.lines.push_back(
        fmt::format("rank {} last wrote: {}", index, tail.substr(tail.find_last_of("\r\n") + 1)));
  }
  root_cause.lines.push_back(
      fmt::format("rank {} on host {} failed first: it {}", index, hosts_[rank.host].name, cause));
  return root_cause;
}

}  // namespace roundel::launcher
