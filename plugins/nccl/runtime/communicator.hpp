#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "nccl/runtime/library.hpp"
#include "roundel/backend.h"

namespace roundel::nccl {

/// A blocking communicator, since a nonblocking one starts a thread for each group of calls.
///
/// One thread uses it. Another may call abort() to release that one from a call.
class Communicator {
 public:
  static void create_unique_id(roundel_token& invitation);

  /// Connects to the other ranks. `pause` is called until they have come, and may throw to give up.
  Communicator(int gpu, int rank, int size, const roundel_token& invitation,
               const std::function<void()>& pause);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(); }

  void disconnect();
  /// Does nothing after disconnect().
  void abort();
  /// Throws if it has failed, at any time.
  void check() const;

  /// Runs `calls(nccl, comm)`, which returns the result of its last call, as one NCCL group. All
  /// the calls are enqueued when this returns, so a kernel or an event may follow them.
  void run_grouped(std::string_view what,
                   const std::function<ncclResult_t(const Library&, ncclComm_t)>& calls) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

 private:
  /// Throws after abort().
  [[nodiscard]] ncclComm_t handle() const;

  const Library& nccl_ = Library::get();
  int rank_;
  int size_;
  std::atomic<ncclComm_t> comm_{nullptr};
};

}  // namespace roundel::nccl
