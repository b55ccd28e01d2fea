#pragma once

#include <chrono>
#include <memory>
#include <optional>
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

/// A submitted operation. Copies refer to the same operation, and dropping them does not cancel it.
///
/// On a GPU, an operation *ends* when it is enqueued in the engine's stream, and waiting makes the
/// tensors' stream wait for that one. The calling thread never waits for the GPU.
class ROUNDEL_API Work {
 public:
  /// @return Whether the operation has ended, with or without an error.
  [[nodiscard]] bool ended() const noexcept;

  /// Does a little of the engine's work. Never waits for another rank.
  /// @return The same as ended().
  [[nodiscard]] bool poll() const;

  /// Waits for the operation to end. Call wait() afterwards for its output or its error.
  /// @param timeout The longest time to wait.
  /// @return False if the time ran out. The operation then continues.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) const;

  /// Waits for the operation to end.
  /// @return The output, which is valid as long as this Work.
  /// @throws Error The operation's error; see Engine.
  const Tensor& wait() const;  // NOLINT(modernize-use-nodiscard): in-place callers need none

  /// Like wait(), for a group.
  /// @return The outputs, in the order of the inputs.
  std::span<const Tensor> wait_all() const;  // NOLINT(modernize-use-nodiscard)

  /// Like wait_all(), but on a GPU it makes `stream` wait instead of the tensors' own stream.
  /// @param stream A `cudaStream_t`. Outputs that the engine allocated are freed in the stream that
  ///   waited last, which must still exist then, and must not be cudaStreamPerThread.
  /// @return The outputs.
  /// @throws Error If the operation has failed.
  std::span<const Tensor> wait_on(void* stream) const;  // NOLINT(modernize-use-nodiscard)
  /// @return The device that the operation's tensors are on.
  [[nodiscard]] Device device() const noexcept;
  /// @return Whether the operation has ended and no GPU accesses its tensors any more.
  [[nodiscard]] bool settled() const noexcept;

  /// Like wait(), for an alltoall.
  /// @return How many rows of the output came from each member of the process set. It is valid as
  ///   long as this Work, and empty for any other operation.
  [[nodiscard]] std::span<const std::int64_t> received_splits() const;

 private:
  friend class Engine;
  Work(std::shared_ptr<detail::Runtime> runtime, std::shared_ptr<detail::Operation> operation);

  std::shared_ptr<detail::Runtime> runtime_;
  std::shared_ptr<detail::Operation> operation_;
};

/// A handle to this rank's engine. Any thread may call any method.
///
/// Each collective submits an operation and returns its Work at once. Operations are matched across
/// ranks by name, in whatever order they are submitted. Unnamed ones are matched in the order of
/// submission. Until an operation ends, its tensors must stay alive, its input unchanged and its
/// output unread. An output may overlap its input only if this rank's own elements stay where they
/// are, and in an alltoall not at all.
///
/// Submitting throws an Error with ErrorCode::InvalidArgument for a bad tensor or option, and
/// DuplicateName if the same kind of collective is in flight under that name. Waiting throws
/// Mismatch if the ranks disagree. Once the job has ended, both throw its cause, such as Shutdown,
/// Stalled or System.
///
/// A *group* is one operation on several tensors, of any dtypes: all are done, or none is touched.
/// Its `outputs` may be left empty, as the output of a single tensor may be left out.
class ROUNDEL_API Engine {
 public:
  /// Not for programs: they get an Engine from init().
  explicit Engine(std::shared_ptr<detail::Runtime> runtime);

  /// @return This process's rank, from 0 to size() - 1.
  [[nodiscard]] int rank() const noexcept;
  /// @return The number of ranks in the job.
  [[nodiscard]] int size() const noexcept;
  /// @return This rank's position among the ranks of its host.
  [[nodiscard]] int local_rank() const noexcept;
  /// @return The number of ranks on this host.
  [[nodiscard]] int local_size() const noexcept;
  /// @return This rank's position among the ranks that have its local rank, one on each host.
  [[nodiscard]] int cross_rank() const noexcept;
  /// @return The number of ranks that have this local rank.
  [[nodiscard]] int cross_size() const noexcept;
  /// @return Whether all hosts have the same number of ranks.
  [[nodiscard]] bool is_homogeneous() const noexcept;
  /// @return Whether the program's threads may call MPI while the engine's do.
  [[nodiscard]] bool mpi_threads_supported() const noexcept;

  /// Reduces a tensor over the ranks, in place.
  /// @param tensor The input and the output. All ranks must give the same dtype and shape.
  /// @param options The name, op, scale factors, compression and process set.
  [[nodiscard]] Work allreduce(Tensor tensor, AllreduceOptions options = {}) const;

  /// The same, out of place.
  /// @param input This rank's values.
  /// @param output Receives the result. It has the dtype and shape of `input`.
  [[nodiscard]] Work allreduce(Tensor input, Tensor output, AllreduceOptions options = {}) const;

  /// Copies the root's tensor to all ranks, in place.
  /// @param tensor Read on the root, and written elsewhere. All ranks give the same dtype and
  ///   shape.
  /// @param options The name, root and process set.
  [[nodiscard]] Work broadcast(Tensor tensor, BroadcastOptions options = {}) const;

  /// The same, out of place.
  /// @param input The data on the root. All ranks give the same dtype and shape.
  /// @param output Receives the root's `input` on every rank, including the root.
  [[nodiscard]] Work broadcast(Tensor input, Tensor output, BroadcastOptions options = {}) const;

  /// Concatenates the ranks' tensors along the first dimension. The engine allocates the output.
  /// @param input Its first dimension may differ between ranks. A scalar counts as one row.
  /// @param options The name and process set.
  [[nodiscard]] Work allgather(Tensor input, AllgatherOptions options = {}) const;

  /// The same, into the caller's memory.
  /// @param output If the rows do not fit it exactly, the operation fails on this rank alone.
  [[nodiscard]] Work allgather(Tensor input, Tensor output, AllgatherOptions options = {}) const;

  /// Sends each member some rows, and concatenates those that arrive. The engine allocates the
  /// output, and Work::received_splits() says where its rows came from.
  /// @param input The rows for all members, in the members' order. It must not be a scalar.
  /// @param options The name, splits and process set.
  [[nodiscard]] Work alltoall(Tensor input, AlltoallOptions options = {}) const;

  /// The same, into the caller's memory.
  /// @param output If the rows do not fit it exactly, the operation fails on this rank alone.
  [[nodiscard]] Work alltoall(Tensor input, Tensor output, AlltoallOptions options = {}) const;

  /// Reduces like allreduce(), and gives each member its share of the rows. If they do not divide
  /// evenly, the first members get one more. The engine allocates the output.
  /// @param input All ranks must give the same dtype and shape. It must not be a scalar.
  /// @param options As for allreduce(), except that Adasum is refused.
  [[nodiscard]] Work reducescatter(Tensor input, ReducescatterOptions options = {}) const;

  /// The same, into the caller's memory.
  /// @param output It must have the shape of this rank's share.
  [[nodiscard]] Work reducescatter(Tensor input, Tensor output,
                                   ReducescatterOptions options = {}) const;

  /// Submits an operation that ends once all members have submitted it.
  /// @param options The name and process set.
  [[nodiscard]] Work barrier(BarrierOptions options = {}) const;

  /// allreduce() for a group. Get the results from Work::wait_all().
  /// @param inputs The tensors, all on one device.
  /// @param outputs One for each input, or none to work in place.
  /// @param options They apply to every tensor.
  [[nodiscard]] Work grouped_allreduce(std::vector<Tensor> inputs, std::vector<Tensor> outputs = {},
                                       AllreduceOptions options = {}) const;
  /// broadcast() for a group. The parameters are as for grouped_allreduce().
  [[nodiscard]] Work grouped_broadcast(std::vector<Tensor> inputs, std::vector<Tensor> outputs = {},
                                       BroadcastOptions options = {}) const;
  /// allgather() for a group. The parameters are as for grouped_allreduce(), except that the engine
  /// allocates the outputs if there are none.
  [[nodiscard]] Work grouped_allgather(std::vector<Tensor> inputs, std::vector<Tensor> outputs = {},
                                       AllgatherOptions options = {}) const;
  /// reducescatter() for a group. The parameters are as for grouped_allgather().
  [[nodiscard]] Work grouped_reducescatter(std::vector<Tensor> inputs,
                                           std::vector<Tensor> outputs = {},
                                           ReducescatterOptions options = {}) const;

  /// Lets the other ranks' operations continue without this rank, until all ranks have joined. This
  /// rank must submit nothing meanwhile.
  /// @return A Work whose output is an int32 scalar: the rank that joined last.
  [[nodiscard]] Work join() const;

  /// Allocates an uninitialised tensor in the arena, the shared memory in which the ranks of one
  /// host reduce without copies. If the arena is full, it warns once and uses ordinary memory.
  /// @param shape The size of each dimension.
  /// @param dtype The type of the elements.
  /// @return A tensor whose `owner` keeps the memory alive, also after the engine has ended.
  /// @throws Error InvalidArgument for a bad `shape` or `dtype`, or OutOfMemory.
  [[nodiscard]] Tensor empty(std::vector<std::int64_t> shape, DType dtype) const;
  /// @return Whether all of `tensor` is in this rank's arena.
  [[nodiscard]] bool in_arena(const Tensor& tensor) const;

  /// Allocates an uninitialised tensor on a GPU, in memory that is registered with NCCL. An
  /// allreduce needs fewer copies if all ranks reduce the start of such a tensor in place. In every
  /// other use it is ordinary memory. Dropping its last `owner` waits for the GPU, as cudaFree
  /// does. So keep an `owner` until the operations on it have finished, or the engine's thread may
  /// have to wait.
  /// @param shape The size of each dimension.
  /// @param dtype The type of the elements.
  /// @param device The GPU.
  /// @return Nothing if the job has one rank, or if the settings, NCCL or the GPU give no such
  ///   memory.
  /// @throws Error If the `device` cannot be opened, or for a bad `shape` or `dtype`.
  [[nodiscard]] std::optional<Tensor> empty_registered(std::vector<std::int64_t> shape, DType dtype,
                                                       Device device) const;

  /// @return What this rank's engine has done since init().
  [[nodiscard]] Stats stats() const;

  /// On rank 0, starts to record all ranks' operations as a Chrome trace, after ending any earlier
  /// recording. On other ranks it does nothing.
  /// @param path The file to write.
  /// @throws Error If the file cannot be written.
  void start_timeline(const std::string& path) const;

  /// On rank 0, stops recording, and returns when the file is complete. On other ranks it does
  /// nothing.
  void stop_timeline() const;

 private:
  [[nodiscard]] Work submit(std::shared_ptr<detail::Operation> operation) const;

  std::shared_ptr<detail::Runtime> runtime_;
};

}  // namespace roundel
