#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "common/request.hpp"
#include "tensors.hpp"

namespace roundel::tensorflow {

using plugin::Collective;
using plugin::Request;

/// Maps a status to the TensorFlow error code that Horovod's ops would give.
Code code_for(roundel_status status);
/// Throws the error of the last call.
void require_ok(roundel_status status, const std::string& advice = {});

/// An operation of the engine's, with the tensors that it works on. It must live until it has
/// ended, which on a GPU means that it has been enqueued.
class PendingOp {
 public:
  /// Submits the operation. Without `outputs`, the device's allocator or the engine makes them. An
  /// alltoall's second input holds its splits.
  PendingOp(Request request, const KernelDevice& device, const std::vector<roundel_tensor>& inputs,
            std::vector<TensorRef> held, std::vector<TensorRef> outputs);
  PendingOp(const PendingOp&) = delete;
  PendingOp& operator=(const PendingOp&) = delete;
  ~PendingOp();

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] const KernelDevice& device() const { return device_; }
  [[nodiscard]] bool ends_within(std::chrono::nanoseconds time) const;
  [[nodiscard]] bool ended() const { return ends_within({}); }
  /// Waits, and makes the results the op's outputs or throws the operation's error.
  void deliver(Context* context) const;

 private:
  Request request_;
  KernelDevice device_;
  std::vector<TensorRef> held_;
  std::vector<TensorRef> outputs_;
  int count_;
  std::shared_ptr<roundel_work> work_;
};

using PendingOpPtr = std::shared_ptr<const PendingOp>;

}  // namespace roundel::tensorflow
