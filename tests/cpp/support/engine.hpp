// The engine as the suites see it. In a test program with a GPU, each collective's tensors go
// there first, and come back when it is waited for. So one suite tests the host and the device.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "roundel/engine.hpp"

namespace roundel::test {

class Accelerator {
 public:
  virtual ~Accelerator() = default;

  /// The GPU, with one of several streams.
  virtual Device next_device() = 0;
  /// The copy happens in the stream. Its address is `data`'s modulo 16, and it is freed at once.
  virtual std::shared_ptr<void> upload(const void* data, std::size_t bytes, void* stream) = 0;
  /// Waits for the stream.
  virtual void download(void* to, const void* from, std::size_t bytes, void* stream) = 0;
};

/// Each test program links one definition; that for the host gives null.
std::shared_ptr<Accelerator> accelerator_for(const roundel::Engine& engine);

/// The copies of one operation's tensors. They overlap and adjoin as the tensors do.
class Mirror;

class Work : public roundel::Work {
 public:
  Work(roundel::Work work, std::shared_ptr<Mirror> mirror = {})  // NOLINT(*-explicit-*)
      : roundel::Work(std::move(work)), mirror_(std::move(mirror)) {}

  // NOLINTBEGIN(*-use-nodiscard,*-shadowing-*)
  const Tensor& wait() const;
  std::span<const Tensor> wait_all() const;
  // NOLINTEND(*-use-nodiscard,*-shadowing-*)

 private:
  std::shared_ptr<Mirror> mirror_;
};

class Engine : public roundel::Engine {
 public:
  using Tensors = std::vector<Tensor>;

  explicit Engine(roundel::Engine engine)
      : roundel::Engine(std::move(engine)), accelerator_(accelerator_for(*this)) {}

  [[nodiscard]] bool on_device() const { return accelerator_ != nullptr; }
  /// Whether the order of a sum is the same wherever an element lies.
  [[nodiscard]] bool sums_in_order() const;
  [[nodiscard]] const roundel::Engine& plain() const { return *this; }

  // NOLINTBEGIN(*-use-nodiscard,*-shadowing-*)
  Work allreduce(Tensor tensor, AllreduceOptions options = {}) const;
  Work allreduce(Tensor input, Tensor output, AllreduceOptions options = {}) const;
  Work broadcast(Tensor tensor, BroadcastOptions options = {}) const;
  Work broadcast(Tensor input, Tensor output, BroadcastOptions options = {}) const;
  Work allgather(Tensor input, AllgatherOptions options = {}) const;
  Work allgather(Tensor input, Tensor output, AllgatherOptions options = {}) const;
  Work alltoall(Tensor input, AlltoallOptions options = {}) const;
  Work alltoall(Tensor input, Tensor output, AlltoallOptions options = {}) const;
  Work reducescatter(Tensor input, ReducescatterOptions options = {}) const;
  Work reducescatter(Tensor input, Tensor output, ReducescatterOptions options = {}) const;
  Work grouped_allreduce(Tensors inputs, Tensors outputs = {}, AllreduceOptions options = {}) const;
  Work grouped_broadcast(Tensors inputs, Tensors outputs = {}, BroadcastOptions options = {}) const;
  Work grouped_allgather(Tensors inputs, Tensors outputs = {}, AllgatherOptions options = {}) const;
  Work grouped_reducescatter(Tensors inputs, Tensors outputs = {},
                             ReducescatterOptions options = {}) const;
  // NOLINTEND(*-use-nodiscard,*-shadowing-*)

 private:
  /// `submit` reads the tensors, which lie on the GPU by then.
  [[nodiscard]] Work mirrored(const std::vector<Tensor*>& tensors,
                              const std::function<roundel::Work()>& submit) const;

  std::shared_ptr<Accelerator> accelerator_;
};

}  // namespace roundel::test
