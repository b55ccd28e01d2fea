#include "transport/bootstrap/pmi_relay.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "transport/bootstrap/pmi_server.hpp"
#include "util/thread.hpp"

namespace roundel::detail {
namespace {

std::atomic<bool> has_started{false};
std::atomic<int> first_lost{-1};

int number_at(const std::string& text) {
  return static_cast<int>(std::strtol(text.c_str(), nullptr, 10));
}

void note_loss(int rank) {
  if (first_lost < 0) first_lost = rank;
  if (has_started) return;
  static_cast<void>(std::fprintf(
      stderr, "roundel: error: init() cannot complete: rank %d has ended while MPI was starting\n",
      rank));
  _exit(1);
}

void relay(Connection& mpi, Connection& store) {
  while (mpi.is_open()) {
    await({mpi.descriptor(), store.descriptor()}, std::chrono::hours(1));
    while (const auto request = mpi.next_line()) {
      // MPICH waits for its launcher to end it.
      if (pmi_field(*request, "cmd") == "abort") _exit(number_at(pmi_field(*request, "exitcode")));
      if (!store.is_open()) return;
      store.send(*request + "\n");
    }
    while (const auto reply = store.next_line()) {
      if (reply->starts_with("lost ")) {
        note_loss(number_at(reply->substr(reply->find(' '))));
        continue;
      }
      mpi.send(*reply + "\n");
      if (*reply == "cmd=finalize_ack") return;
    }
    if (!store.is_open()) note_loss(0);
  }
}

}  // namespace

int start_pmi_relay(Connection store) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_with_errno("cannot make a socket pair");
  start_without_signals("roundel-pmi", [mpi = Connection(Descriptor(ends[0])),
                                        store = std::move(store)]() mutable {
    relay(mpi, store);
  }).detach();
  return ends[1];
}

void mpi_has_started() { has_started = true; }

std::optional<int> lost_rank() {
  const int rank = first_lost;
  return rank < 0 ? std::nullopt : std::optional(rank);
}

}  // namespace roundel::detail
