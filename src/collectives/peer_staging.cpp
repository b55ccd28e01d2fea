#include "collectives/peer_staging.hpp"

#include <algorithm>
#include <bit>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// On one host, a cell stays in the cache between its writer and its reader.
constexpr std::size_t kLocalCellBytes = 128 * kKiB;

}  // namespace

Cells::Cells(const Host& host) {
  if (host.spans_hosts()) mail_ = SharedMemory::create_private(2 * host.slot_size());
}

void Cells::prepare(Team& team, const Plan& plan, std::size_t element_room) {
  team_ = &team;
  plan_ = plan;
  in_arena_ = plan.in_arena && team.local_size() > 1 && !plan.parcels.front().compressed() &&
              plan.tensors * team.size() <= Segment::kMaxPlacements;
  cell_bytes_ = std::bit_floor(team.slot_size() / 2 / team.size());
  if (!team.spans_hosts()) cell_bytes_ = std::min(cell_bytes_, kLocalCellBytes);
  cell_elements_ = cell_bytes_ / element_room;
  if (cell_elements_ == 0) fail(ErrorCode::System, "{} ranks are too many for a slot", team.size());
  rounds_ = divide_up(plan.longest, cell_elements_);
}

Task Cells::open() {
  co_await team_->all_arrived();
  if (!in_arena_) co_return;
  const std::byte* base = team_->arena_base(team_->local_rank());
  auto& placements = team_->segment(team_->local_rank()).placements;
  for (std::size_t destination = 0; destination < plan_.parcels.size(); ++destination) {
    std::size_t index = destination * plan_.tensors;
    for (const Pieces::Tensor& tensor : plan_.parcels[destination].tensors()) {
      placements[index++].input = static_cast<std::uint64_t>(tensor.input - base);
    }
  }
}

Task Cells::meet(std::size_t step, std::size_t last_step) {
  if (!in_arena_ || step == 0 || step == last_step) team_->arrive();
  if (step < last_step || in_arena_) co_await team_->all_arrived();
  if (step > 0 && step < rounds_) co_await Breather{};
}

std::span<std::byte> Cells::stage(int destination, std::size_t round) const {
  const Pieces& parcel = plan_.parcels[destination];
  std::byte* const to = cell(team_->local_rank(), destination, round);
  parcel.publish(portion(parcel, round), to);
  return {to, portion(parcel, round).size() * parcel.element_size()};
}

std::byte* Cells::cell(int local, int destination, std::size_t round) const {
  return team_->slot(local) + offset_of(destination, round);
}

const std::byte* Cells::find(int local, int destination, std::size_t round,
                             const Pieces::Span& span) const {
  if (in_arena_) {
    const auto& placements = team_->segment(local).placements;
    const std::uint64_t input = placements[destination * plan_.tensors + span.tensor].input;
    return team_->arena_base(local) + input + span.offset;
  }
  return cell(local, destination, round) +
         (span.position - round * cell_elements_) * plan_.parcels.front().element_size();
}

std::byte* Cells::inbox(int index, std::size_t round) const {
  return mail_->data() + offset_of(index, round);
}

std::byte* Cells::outbox(int index, std::size_t round) const {
  return inbox(index, round) + team_->slot_size();
}

}  // namespace roundel::detail
