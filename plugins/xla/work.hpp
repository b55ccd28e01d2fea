#pragma once

#include <chrono>
#include <memory>

#include "common/request.hpp"
#include "xla/frame.hpp"

namespace roundel::xla {

/// The operation that a call's attribute `request` describes.
class Work {
 public:
  /// Submits it.
  explicit Work(const Frame& frame);

  /// Blocks only the host, not the stream. finish() reports any error.
  void wait_for(std::chrono::nanoseconds time) const;
  /// Waits, and throws the operation's error. On a GPU the host waits only until the operation is
  /// enqueued, and the call's stream waits for it to finish.
  void finish() const;

 private:
  void require_stated_splits() const;

  plugin::Request request_;
  std::int64_t alltoall_rows_ = 0;
  std::unique_ptr<roundel_work, void (*)(roundel_work*)> work_{nullptr, roundel_work_free};
};

}  // namespace roundel::xla
