#include "transport/bootstrap/pmi_relay.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "transport/bootstrap/pmi_protocol.hpp"
#include "util/number.hpp"
#include "util/thread.hpp"

namespace roundel::detail {
namespace {

std::atomic<bool> has_started{false};
std::atomic<int> first_lost{-1};

void note_loss(int rank) {
  if (first_lost < 0) first_lost = rank;
  if (has_started) return;
  static_cast<void>(std::fprintf(
      stderr, "roundel: error: init() cannot complete: rank %d has ended while MPI was starting\n",
      rank));
  _exit(1);
}

void relay(Connection& mpi, Connection& store) {
  bool awaits_reply = false;
  while (mpi.is_open()) {
    await({mpi.descriptor(), store.descriptor()}, std::chrono::hours(1));
    while (const auto request = mpi.next_line()) {
      // After an abort, MPICH expects its launcher to kill the process.
      if (pmi_field(*request, "cmd") == "abort")
        _exit(parse_number<int>(pmi_field(*request, "exitcode")).value_or(1));
      if (!store.is_open()) return;
      store.send(*request + "\n");
      awaits_reply = true;
    }
    while (const auto reply = store.next_line()) {
      if (reply->starts_with("lost ")) {
        note_loss(parse_number<int>(reply->substr(reply->find(' ') + 1)).value_or(0));
        continue;
      }
      mpi.send(*reply + "\n");
      awaits_reply = false;
      if (*reply == "cmd=finalize_ack") return;
    }
    if (store.is_open()) continue;
    note_loss(0);
    if (awaits_reply) return;  // Only the end of the connection can end MPICH's wait.
  }
}

}  // namespace

int start_pmi_relay(Connection store) {
  auto [ours, theirs] = socket_pair();
  start_without_signals("roundel-pmi", [mpi = Connection(std::move(ours)),
                                        store = std::move(store)]() mutable {
    relay(mpi, store);
  }).detach();
  return fcntl(theirs.number(), F_DUPFD_CLOEXEC, 0);  // MPICH closes this copy.
}

void mpi_has_started() { has_started = true; }

std::optional<int> lost_rank() {
  const int rank = first_lost;
  return rank < 0 ? std::nullopt : std::optional(rank);
}

}  // namespace roundel::detail
