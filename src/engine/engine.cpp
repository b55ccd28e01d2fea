#include "roundel/engine.hpp"

#include "engine/operation.hpp"
#include "engine/runtime.hpp"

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

}  // namespace

Work::Work(std::shared_ptr<detail::Runtime> runtime, std::shared_ptr<detail::Operation> operation)
    : runtime_(std::move(runtime)), operation_(std::move(operation)) {}

bool Work::ended() const noexcept { return operation_->ended.load(std::memory_order_acquire); }

bool Work::poll() const { return wait_for(std::chrono::nanoseconds::zero()); }

bool Work::wait_for(std::chrono::nanoseconds timeout) const {
  return runtime_->wait(*operation_, timeout);
}

const Tensor& Work::wait() const {
  runtime_->wait(*operation_, std::chrono::nanoseconds::max());
  if (operation_->error) throw Error(*operation_->error);
  return operation_->output;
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

Work Engine::submit(std::shared_ptr<detail::Operation> operation) const {
  runtime_->submit(operation);
  return {runtime_, std::move(operation)};
}

Work Engine::allreduce(Tensor tensor, AllreduceOptions options) const {
  return submit(detail::make_allreduce(std::move(tensor), nullptr, std::move(options)));
}

Work Engine::allreduce(Tensor input, Tensor output, AllreduceOptions options) const {
  return submit(detail::make_allreduce(std::move(input), &output, std::move(options)));
}

Work Engine::broadcast(Tensor tensor, BroadcastOptions options) const {
  return submit(detail::make_broadcast(std::move(tensor), nullptr, std::move(options), size()));
}

Work Engine::broadcast(Tensor input, Tensor output, BroadcastOptions options) const {
  return submit(detail::make_broadcast(std::move(input), &output, std::move(options), size()));
}

Work Engine::allgather(Tensor input, AllgatherOptions options) const {
  return submit(detail::make_allgather(std::move(input), std::move(options)));
}

Work Engine::barrier(BarrierOptions options) const {
  return submit(detail::make_barrier(std::move(options)));
}

Tensor Engine::empty(std::vector<std::int64_t> shape, DType dtype) const {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  tensor.owner = runtime_->allocate(byte_size(tensor));
  tensor.data = tensor.owner.get();
  return tensor;
}

bool Engine::in_arena(const Tensor& tensor) const {
  return runtime_->in_arena(tensor.data, byte_size(tensor));
}

}  // namespace roundel
