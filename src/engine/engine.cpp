#include "roundel/engine.hpp"

#include "engine/make_operation.hpp"
#include "engine/runtime.hpp"
#include "util/paths.hpp"

namespace roundel {
namespace {

/// How many of the first `hosts` hosts have a rank with this rank's local rank.
int count_cross_ranks(const detail::Layout& placement, int rank, int hosts) {
  int count = 0;
  for (int host = 0; host < hosts; ++host) {
    if (std::ssize(placement.ranks_on(host)) > placement.local_rank(rank)) ++count;
  }
  return count;
}

detail::OpArguments arguments(detail::Runtime& runtime, std::span<Tensor> inputs = {},
                              std::span<Tensor> outputs = {}) {
  return {runtime.rank(), runtime.placement().size(), runtime.lazy_context(), inputs, outputs};
}

}  // namespace

Work::Work(std::shared_ptr<detail::Runtime> runtime, std::shared_ptr<detail::Operation> operation)
    : runtime_(std::move(runtime)), operation_(std::move(operation)) {}

bool Work::ended() const noexcept { return operation_->ended.load(std::memory_order_acquire); }

bool Work::poll() const { return wait_for(std::chrono::nanoseconds::zero()); }

bool Work::wait_for(std::chrono::nanoseconds timeout) const {
  return runtime_->wait(*operation_, timeout);
}

const Tensor& Work::wait() const {
  static const auto& nothing = *new Tensor{.shape = {0}};
  const std::span<const Tensor> outputs = wait_all();
  return outputs.empty() ? nothing : outputs.front();
}

std::span<const std::int64_t> Work::received_splits() const {
  runtime_->wait(*operation_, std::chrono::nanoseconds::max());
  if (operation_->error) throw Error(*operation_->error);
  if (operation_->action().collective != detail::Collective::Alltoall) return {};
  return {operation_->rows.data(), operation_->rows.size()};
}

bool Work::settled() const noexcept {
  return ended() && (!operation_->dependency || operation_->dependency->settled());
}

Device Work::device() const noexcept { return operation_->device(); }

std::span<const Tensor> Work::wait_all() const { return wait_on(device().stream); }

std::span<const Tensor> Work::wait_on(void* stream) const {
  runtime_->wait(*operation_, std::chrono::nanoseconds::max());
  // An operation that failed on this rank alone still reads its input.
  if (operation_->dependency) operation_->dependency->make_wait(stream);
  if (operation_->error) throw Error(*operation_->error);
  return {operation_->outputs.data(), operation_->outputs.size()};
}

Engine::Engine(std::shared_ptr<detail::Runtime> runtime) : runtime_(std::move(runtime)) {}

int Engine::rank() const noexcept { return runtime_->rank(); }

int Engine::size() const noexcept { return runtime_->placement().size(); }

int Engine::local_rank() const noexcept { return runtime_->placement().local_rank(rank()); }

int Engine::local_size() const noexcept {
  return static_cast<int>(runtime_->placement().ranks_beside(rank()).size());
}

int Engine::cross_rank() const noexcept {
  return count_cross_ranks(runtime_->placement(), rank(), runtime_->placement().host_of(rank()));
}

int Engine::cross_size() const noexcept {
  return count_cross_ranks(runtime_->placement(), rank(), runtime_->placement().host_count());
}

bool Engine::is_homogeneous() const noexcept {
  return runtime_->placement().smallest_host() == runtime_->placement().largest_host();
}

bool Engine::mpi_threads_supported() const noexcept { return runtime_->transport_takes_threads(); }

Work Engine::submit(std::shared_ptr<detail::Operation> operation) const {
  runtime_->submit(operation);
  return {runtime_, std::move(operation)};
}

Work Engine::allreduce(Tensor tensor, AllreduceOptions options) const {
  return submit(detail::make_allreduce(arguments(*runtime_, {&tensor, 1}), std::move(options)));
}

Work Engine::allreduce(Tensor input, Tensor output, AllreduceOptions options) const {
  return submit(
      detail::make_allreduce(arguments(*runtime_, {&input, 1}, {&output, 1}), std::move(options)));
}

Work Engine::grouped_allreduce(std::vector<Tensor> inputs, std::vector<Tensor> outputs,
                               AllreduceOptions options) const {
  return submit(detail::make_allreduce(arguments(*runtime_, inputs, outputs), std::move(options)));
}

Work Engine::broadcast(Tensor tensor, BroadcastOptions options) const {
  return submit(detail::make_broadcast(arguments(*runtime_, {&tensor, 1}), std::move(options)));
}

Work Engine::broadcast(Tensor input, Tensor output, BroadcastOptions options) const {
  return submit(
      detail::make_broadcast(arguments(*runtime_, {&input, 1}, {&output, 1}), std::move(options)));
}

Work Engine::grouped_broadcast(std::vector<Tensor> inputs, std::vector<Tensor> outputs,
                               BroadcastOptions options) const {
  return submit(detail::make_broadcast(arguments(*runtime_, inputs, outputs), std::move(options)));
}

Work Engine::allgather(Tensor input, AllgatherOptions options) const {
  return submit(detail::make_allgather(arguments(*runtime_, {&input, 1}), std::move(options)));
}

Work Engine::allgather(Tensor input, Tensor output, AllgatherOptions options) const {
  return submit(
      detail::make_allgather(arguments(*runtime_, {&input, 1}, {&output, 1}), std::move(options)));
}

Work Engine::grouped_allgather(std::vector<Tensor> inputs, std::vector<Tensor> outputs,
                               AllgatherOptions options) const {
  return submit(detail::make_allgather(arguments(*runtime_, inputs, outputs), std::move(options)));
}

Work Engine::alltoall(Tensor input, AlltoallOptions options) const {
  return submit(detail::make_alltoall(arguments(*runtime_, {&input, 1}), std::move(options)));
}

Work Engine::alltoall(Tensor input, Tensor output, AlltoallOptions options) const {
  return submit(
      detail::make_alltoall(arguments(*runtime_, {&input, 1}, {&output, 1}), std::move(options)));
}

Work Engine::reducescatter(Tensor input, ReducescatterOptions options) const {
  return submit(detail::make_reducescatter(arguments(*runtime_, {&input, 1}), std::move(options)));
}

Work Engine::reducescatter(Tensor input, Tensor output, ReducescatterOptions options) const {
  return submit(detail::make_reducescatter(arguments(*runtime_, {&input, 1}, {&output, 1}),
                                           std::move(options)));
}

Work Engine::grouped_reducescatter(std::vector<Tensor> inputs, std::vector<Tensor> outputs,
                                   ReducescatterOptions options) const {
  return submit(
      detail::make_reducescatter(arguments(*runtime_, inputs, outputs), std::move(options)));
}

Work Engine::barrier(BarrierOptions options) const {
  return submit(detail::make_barrier(arguments(*runtime_), std::move(options)));
}

Work Engine::join() const { return submit(detail::make_join()); }

Tensor Engine::empty(std::vector<std::int64_t> shape, DType dtype) const {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  tensor.owner = runtime_->allocate(byte_size(tensor));
  tensor.data = tensor.owner.get();
  return tensor;
}

bool Engine::in_arena(const Tensor& tensor) const {
  return runtime_->in_arena(tensor.data, byte_size(tensor));
}

std::optional<Tensor> Engine::empty_registered(std::vector<std::int64_t> shape, DType dtype,
                                               Device device) const {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape), .device = device};
  tensor.owner = runtime_->allocate_registered(byte_size(tensor), device);
  tensor.data = tensor.owner.get();
  return tensor.owner ? std::optional(std::move(tensor)) : std::nullopt;
}

Stats Engine::stats() const { return runtime_->stats(); }

void Engine::start_timeline(const std::string& path) const {
  runtime_->start_timeline(detail::local_path(path));
}

void Engine::stop_timeline() const { runtime_->stop_timeline(); }

}  // namespace roundel
