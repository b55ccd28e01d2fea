#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "roundel/error.hpp"
#include "roundel/export.h"
#include "roundel/options.hpp"
#include "roundel/stats.hpp"
#include "roundel/tensor.hpp"

namespace roundel {

namespace detail {
class Runtime;
struct Operation;
}  // namespace detail

/// A submitted operation. Copies refer to the same one, and dropping them does not cancel it.
///
/// On a device, an operation *ends* when it is in the engine's stream, and waiting makes the
/// tensors' stream wait for that one. The calling thread never waits for the device.
class ROUNDEL_API Work {
 public:
  /// Whether the operation has ended, well or not.
  [[nodiscard]] bool ended() const noexcept;
  /// The same, after a little of the engine's work. Never waits for another rank.
  [[nodiscard]] bool poll() const;
  /// Returns false if the time ran out; the operation then goes on.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) const;
  /// Waits for the end, and returns the output, valid as long as this Work, or throws the Error.
  const Tensor& wait() const;  // NOLINT(modernize-use-nodiscard): in-place callers need none
  /// The same for a group, whose outputs are in the order of its inputs.
  std::span<const Tensor> wait_all() const;  // NOLINT(modernize-use-nodiscard)
  /// The same, but on a device it is `stream` that waits, and not the tensors' own. Outputs that
  /// the engine allocated are freed in the stream that waited last, which must still exist, and
  /// must not be cudaStreamPerThread.
  std::span<const Tensor> wait_on(void* stream) const;  // NOLINT(modernize-use-nodiscard)
  /// Where its tensors lie.
  [[nodiscard]] Device device() const noexcept;
  /// Whether it has ended, and no device touches its tensors any more.
  [[nodiscard]] bool settled() const noexcept;
  /// The same as wait() for an alltoall: how many rows of the output came from each member.
  [[nodiscard]] std::span<const std::int64_t> received_splits() const;

 private:
  friend class Engine;
  Work(std::shared_ptr<detail::Runtime> runtime, std::shared_ptr<detail::Operation> operation);

  std::shared_ptr<detail::Runtime> runtime_;
  std::shared_ptr<detail::Operation> operation_;
};

/// A handle to this rank's engine. Any thread may call any method.
///
/// Operations pair across ranks by name, in whatever order they are submitted. Unnamed ones pair in
/// the order of submission. Until an operation ends, its tensors must stay alive, its input
/// unchanged and its output unread. An output may overlap its input only so that this rank's own
/// elements stay where they are, and in an alltoall not at all.
///
/// A *group* is one operation on several tensors, of any dtypes: all are done, or none is touched.
/// Its `outputs` may be left empty, as the output of a single tensor may be left out.
class ROUNDEL_API Engine {
 public:
  /// Not for programs: they get an Engine from init().
  explicit Engine(std::shared_ptr<detail::Runtime> runtime);

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  /// Position among the ranks of this host.
  [[nodiscard]] int local_rank() const noexcept;
  [[nodiscard]] int local_size() const noexcept;
  /// Position among the ranks that have this local rank, one on each host.
  [[nodiscard]] int cross_rank() const noexcept;
  [[nodiscard]] int cross_size() const noexcept;
  /// Whether all hosts have equally many ranks.
  [[nodiscard]] bool is_homogeneous() const noexcept;
  /// Whether the program's threads may call MPI beside the engine's.
  [[nodiscard]] bool mpi_threads_supported() const noexcept;

  [[nodiscard]] Work allreduce(Tensor tensor, AllreduceOptions options = {}) const;
  [[nodiscard]] Work allreduce(Tensor input, Tensor output, AllreduceOptions options = {}) const;
  [[nodiscard]] Work broadcast(Tensor tensor, BroadcastOptions options = {}) const;
  [[nodiscard]] Work broadcast(Tensor input, Tensor output, BroadcastOptions options = {}) const;
  /// Concatenates along the first dimension, which may differ between ranks; a scalar counts as one
  /// row. The engine allocates the output.
  [[nodiscard]] Work allgather(Tensor input, AllgatherOptions options = {}) const;
  /// If the rows do not fit `output` exactly, the operation fails on this rank alone.
  [[nodiscard]] Work allgather(Tensor input, Tensor output, AllgatherOptions options = {}) const;
  /// Sends each member some rows, and concatenates those that arrive. Outputs as for allgather.
  [[nodiscard]] Work alltoall(Tensor input, AlltoallOptions options = {}) const;
  [[nodiscard]] Work alltoall(Tensor input, Tensor output, AlltoallOptions options = {}) const;
  /// Gives each member its share of the rows of an allreduce. The first members get the remainder.
  [[nodiscard]] Work reducescatter(Tensor input, ReducescatterOptions options = {}) const;
  [[nodiscard]] Work reducescatter(Tensor input, Tensor output,
                                   ReducescatterOptions options = {}) const;
  [[nodiscard]] Work barrier(BarrierOptions options = {}) const;

  [[nodiscard]] Work grouped_allreduce(std::vector<Tensor> inputs, std::vector<Tensor> outputs = {},
                                       AllreduceOptions options = {}) const;
  [[nodiscard]] Work grouped_broadcast(std::vector<Tensor> inputs, std::vector<Tensor> outputs = {},
                                       BroadcastOptions options = {}) const;
  [[nodiscard]] Work grouped_allgather(std::vector<Tensor> inputs, std::vector<Tensor> outputs = {},
                                       AllgatherOptions options = {}) const;
  [[nodiscard]] Work grouped_reducescatter(std::vector<Tensor> inputs,
                                           std::vector<Tensor> outputs = {},
                                           ReducescatterOptions options = {}) const;

  /// Lets the others' operations go on without this rank, until all ranks have joined. It may
  /// submit nothing meanwhile. The output is an int32 scalar: the rank that joined last.
  [[nodiscard]] Work join() const;

  /// An uninitialised tensor in the arena, where the ranks of one host reduce it without copies.
  /// When the arena is full it warns once and gives ordinary memory. `owner` may outlive the
  /// engine.
  [[nodiscard]] Tensor empty(std::vector<std::int64_t> shape, DType dtype) const;
  [[nodiscard]] bool in_arena(const Tensor& tensor) const;

  [[nodiscard]] Stats stats() const;
  /// On rank 0, these record all ranks' operations in a Chrome trace, which is complete when
  /// stop_timeline() returns. On other ranks they do nothing.
  void start_timeline(const std::string& path) const;
  void stop_timeline() const;

 private:
  [[nodiscard]] Work submit(std::shared_ptr<detail::Operation> operation) const;

  std::shared_ptr<detail::Runtime> runtime_;
};

}  // namespace roundel
