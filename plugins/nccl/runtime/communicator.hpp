#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>

#include "nccl/runtime/library.hpp"
#include "nccl/runtime/registered_memory.hpp"
#include "roundel/backend.h"

namespace roundel::nccl {

/// A blocking communicator, since a nonblocking one starts a thread for each group of calls.
///
/// One thread uses it. Another may call abort() to release that one from a call.
class Communicator {
 public:
  static void create_unique_id(roundel_token& unique_id);

  /// Connects to the other ranks. `pause` is called repeatedly while it waits for them, and may
  /// throw to give up.
  Communicator(int gpu, int rank, int size, const roundel_token& unique_id,
               const std::function<void()>& pause);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(); }

  void disconnect();
  /// Does nothing after disconnect().
  void abort();
  /// Throws if the communicator has failed, also asynchronously.
  void check() const;

  /// Registers the memory, unless it is already, and keeps it until it is released.
  void register_memory(const std::shared_ptr<RegisteredMemory>& memory);
  void deregister_released();

  /// Runs `calls(nccl, comm)`, which returns the result of its last call, as one NCCL group. All
  /// the calls are enqueued when this returns, so a kernel or an event may follow them.
  void run_grouped(std::string_view what,
                   const std::function<ncclResult_t(const Library&, ncclComm_t)>& calls) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

 private:
  /// Throws after abort().
  [[nodiscard]] ncclComm_t handle() const;
  void deregister_if(auto&& is_due);

  const Library& nccl_ = Library::get();
  int rank_;
  int size_;
  std::atomic<ncclComm_t> comm_{nullptr};
  /// Maps each registered block to NCCL's handle for it.
  std::map<std::shared_ptr<RegisteredMemory>, void*> registrations_;
};

}  // namespace roundel::nccl
