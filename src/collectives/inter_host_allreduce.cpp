#include "collectives/inter_host_allreduce.hpp"

namespace roundel::detail {
namespace {

/// Up to this many bytes received, the latency of a second hop costs more than the extra bytes.
constexpr std::size_t kDirectLimit = 16 * kKiB;
/// Range::part() rounds each share up by less than this.
constexpr std::size_t kShareSlack = (Range::kGrain + 1) * 16;

}  // namespace

InterHostAllreduce::InterHostAllreduce(Network& network, const Host& host, std::size_t capacity)
    : network_(network),
      capacity_(capacity),
      inbox_capacity_(round_up(
          std::max(capacity + host.layout().host_count() * kShareSlack, kDirectLimit), 64)),
      buffers_(SharedMemory::create_private(kDepth * (capacity_ + inbox_capacity_))) {}

void InterHostAllreduce::prepare(const ActiveGroup& group, const Reduction& reduction) {
  group_ = &group;
  hosts_ = group.layout().host_count();
  own_host_ = group.host();
  sources_.resize(hosts_);
  reducer_.emplace(reduction, group.layout(), Stage::AcrossHosts);
  element_size_ = size_of(reduction.dtype);
}

std::byte* InterHostAllreduce::partial(std::size_t chunk) const {
  return buffers_->data() + chunk % kDepth * (capacity_ + inbox_capacity_);
}

std::byte* InterHostAllreduce::inbox(std::size_t chunk, int host) const {
  const std::size_t bytes =
      share_of(states_[chunk % kDepth], own_host_).size() * reducer_->partial_size();
  return partial(chunk) + capacity_ + (host < own_host_ ? host : host - 1) * bytes;
}

Range InterHostAllreduce::share_of(const ChunkState& state, int host) const {
  const Range all{0, state.elements};
  return state.direct ? all : all.part(host, hosts_);
}

// Each host starts with its successor, so that not all send to the same one at once.
void InterHostAllreduce::for_other_hosts(auto&& visit) const {
  for (int step = 1; step < hosts_; ++step) {
    const int host = (own_host_ + step) % hosts_;
    visit(host, group_->job_rank(group_->layout().ranks_on(host)[group_->local_rank()]));
  }
}

void InterHostAllreduce::scatter(std::size_t chunk, const std::byte* own, std::size_t elements) {
  const std::size_t size = reducer_->partial_size();
  ChunkState& state = states_[chunk % kDepth];
  state.elements = elements;
  // With two hosts, sending everything directly moves no more bytes than the two hops would.
  state.direct = hosts_ == 2 || elements * size * (hosts_ - 1) <= kDirectLimit;
  state.own = own;
  const std::size_t expected = share_of(state, own_host_).size() * size;
  for_other_hosts([&](int host, int peer) {
    const Range theirs = share_of(state, host);
    state.outgoing.send(network_, peer, {own + theirs.begin * size, theirs.size() * size});
    state.incoming.receive(network_, peer, {inbox(chunk, host), expected});
  });
}

void InterHostAllreduce::fold(std::size_t chunk, Range elements,
                              std::span<std::byte* const> targets) {
  const ChunkState& state = states_[chunk % kDepth];
  const std::size_t size = reducer_->partial_size();
  const std::byte* const own = state.own + share_of(state, own_host_).begin * size;
  for (int host = 0; host < hosts_; ++host) {
    sources_[host] = (host == own_host_ ? own : inbox(chunk, host)) + elements.begin * size;
  }
  (*reducer_)(sources_, targets, elements.size());
}

Task InterHostAllreduce::sum(std::size_t chunk, std::byte* result) {
  ChunkState& state = states_[chunk % kDepth];
  if (state.direct) co_return;
  co_await state.incoming.done(network_);

  const Range own = share_of(state, own_host_);
  std::byte* const own_result = result + own.begin * element_size_;
  fold(chunk, {0, own.size()}, {&own_result, 1});
  for_other_hosts([&](int host, int peer) {
    const Range theirs = share_of(state, host);
    state.outgoing.send(network_, peer, {own_result, own.size() * element_size_});
    state.incoming.receive(network_, peer,
                           {result + theirs.begin * element_size_, theirs.size() * element_size_});
  });
}

Task InterHostAllreduce::finish(std::size_t chunk) {
  ChunkState& state = states_[chunk % kDepth];
  co_await state.incoming.done(network_);
  co_await state.outgoing.done(network_);
}

}  // namespace roundel::detail
