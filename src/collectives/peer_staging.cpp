#include "collectives/peer_staging.hpp"

#include <algorithm>
#include <bit>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// On one host, a region this small stays in the cache between being written and being read.
constexpr std::size_t kLocalRegionBytes = 256 * kKiB;

}  // namespace

PeerStaging::PeerStaging(const Host& host) {
  if (host.spans_hosts()) network_buffers_ = SharedMemory::create_private(2 * host.staging_size());
}

void PeerStaging::prepare(ActiveGroup& group, const Plan& plan, std::size_t element_room) {
  group_ = &group;
  plan_ = plan;
  in_arena_ = plan.in_arena && group.local_size() > 1 && !plan.payloads.front().compressed() &&
              plan.tensors * group.size() <= Segment::kMaxLocations;
  region_bytes_ = std::bit_floor(group.staging_size() / 2 / group.size());
  if (!group.spans_hosts()) region_bytes_ = std::min(region_bytes_, kLocalRegionBytes);
  region_elements_ = region_bytes_ / element_room;
  if (region_elements_ == 0)
    fail(ErrorCode::System, "{} ranks are too many for a staging buffer", group.size());
  rounds_ = divide_up(plan.longest, region_elements_);
}

Task PeerStaging::open() {
  co_await group_->all_arrived();
  if (!in_arena_) co_return;
  const std::byte* base = group_->arena_base(group_->local_rank());
  auto& locations = group_->segment(group_->local_rank()).locations;
  for (std::size_t destination = 0; destination < plan_.payloads.size(); ++destination) {
    std::size_t index = destination * plan_.tensors;
    for (const FusedView::Tensor& tensor : plan_.payloads[destination].tensors()) {
      locations[index++].input = static_cast<std::uint64_t>(tensor.input - base);
    }
  }
}

Task PeerStaging::end_step(std::size_t step, std::size_t last_step) {
  if (!in_arena_ || step == 0 || step == last_step) group_->arrive();
  if (step < last_step || in_arena_) co_await group_->all_arrived();
  if (step > 0 && step < rounds_) co_await Yield{};
}

std::span<std::byte> PeerStaging::stage(int destination, std::size_t round) const {
  const FusedView& payload = plan_.payloads[destination];
  std::byte* const to = region(group_->local_rank(), destination, round);
  payload.publish(portion(payload, round), to);
  return {to, portion(payload, round).size() * payload.element_size()};
}

std::byte* PeerStaging::region(int local, int destination, std::size_t round) const {
  return group_->staging_buffer(local) + offset_of(destination, round);
}

const std::byte* PeerStaging::find(int local, int destination, std::size_t round,
                                   const FusedView::Span& span) const {
  if (in_arena_) {
    const auto& locations = group_->segment(local).locations;
    const std::uint64_t input = locations[destination * plan_.tensors + span.tensor].input;
    return group_->arena_base(local) + input + span.offset;
  }
  return region(local, destination, round) +
         (span.position - round * region_elements_) * plan_.payloads.front().element_size();
}

std::byte* PeerStaging::inbox(int index, std::size_t round) const {
  return network_buffers_->data() + offset_of(index, round);
}

std::byte* PeerStaging::outbox(int index, std::size_t round) const {
  return inbox(index, round) + group_->staging_size();
}

}  // namespace roundel::detail
