#pragma once

#include <cstddef>
#include <functional>

#include "nccl/runtime/library.hpp"
#include "roundel/backend.h"

namespace roundel::nccl {

/// A nonblocking communicator. One thread uses it.
class Communicator {
 public:
  /// Called while NCCL is in progress. It may throw.
  using Pause = std::function<void()>;

  static void create_unique_id(roundel_token& invitation);

  Communicator(int rank, int size, Pause pause)
      : rank_(rank), size_(size), pause_(std::move(pause)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Aborts it, unless it has been disconnected.
  ~Communicator();

  void connect(const roundel_token& invitation);
  void disconnect();
  /// Throws if it has failed, at any time.
  void check() const;

  /// `calls(nccl, comm)` gives the result of its last call. All are in their stream on return, so
  /// that a kernel or an event may follow.
  void run_grouped(std::string_view what,
                   const std::function<ncclResult_t(const Library&, ncclComm_t)>& calls) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

 private:
  [[nodiscard]] bool in_progress(std::string_view what) const;
  void await(ncclResult_t result, std::string_view what) const;

  const Library& nccl_ = Library::get();
  int rank_;
  int size_;
  Pause pause_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace roundel::nccl
