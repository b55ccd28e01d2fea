#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "roundel/error.hpp"
#include "roundel/export.h"
#include "roundel/tensor.hpp"

namespace roundel {

namespace detail {
class Runtime;
struct Operation;
}  // namespace detail

/// A submitted operation. Copies refer to the same one, and dropping them does not cancel it.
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

 private:
  friend class Engine;
  Work(std::shared_ptr<detail::Runtime> runtime, std::shared_ptr<detail::Operation> operation);

  std::shared_ptr<detail::Runtime> runtime_;
  std::shared_ptr<detail::Operation> operation_;
};

/// The result is `postscale * op(prescale * x)` over the ranks' `x`.
struct AllreduceOptions {
  std::string name{};
  ReduceOp op = ReduceOp::Average;
  double prescale = 1.0;
  double postscale = 1.0;
};

struct BroadcastOptions {
  std::string name{};
  int root = 0;
};

struct AllgatherOptions {
  std::string name{};
};

struct BarrierOptions {
  std::string name{};
};

/// A handle to this rank's engine. Any thread may call any method.
///
/// Operations pair across ranks by name, in whatever order they are submitted. Unnamed ones pair in
/// the order of submission. Until an operation ends, its tensors must stay alive, its input
/// unchanged and its output unread. An output is either the input or does not overlap it.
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

  [[nodiscard]] Work allreduce(Tensor tensor, AllreduceOptions options = {}) const;
  [[nodiscard]] Work allreduce(Tensor input, Tensor output, AllreduceOptions options = {}) const;
  [[nodiscard]] Work broadcast(Tensor tensor, BroadcastOptions options = {}) const;
  [[nodiscard]] Work broadcast(Tensor input, Tensor output, BroadcastOptions options = {}) const;
  /// Concatenates along the first dimension, which may differ between ranks; a scalar counts as one
  /// row. The engine allocates the output.
  [[nodiscard]] Work allgather(Tensor input, AllgatherOptions options = {}) const;
  [[nodiscard]] Work barrier(BarrierOptions options = {}) const;

  /// An uninitialised tensor in the arena, where the ranks of one host reduce it without copies.
  /// When the arena is full it warns once and gives ordinary memory. `owner` may outlive the
  /// engine.
  [[nodiscard]] Tensor empty(std::vector<std::int64_t> shape, DType dtype) const;
  [[nodiscard]] bool in_arena(const Tensor& tensor) const;

 private:
  [[nodiscard]] Work submit(std::shared_ptr<detail::Operation> operation) const;

  std::shared_ptr<detail::Runtime> runtime_;
};

}  // namespace roundel
