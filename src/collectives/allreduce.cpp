#include "collectives/allreduce.hpp"

#include <algorithm>
#include <cstring>

namespace roundel::detail {
namespace {

/// Up to this many bytes on the whole host, each rank reduces everything, which saves a wait.
constexpr std::size_t kOneStepLimit = 16 * kKiB;
/// A lane's part of a chunk, small enough to stay in its core's cache from stage to collect.
constexpr std::size_t kPartBytes = 64 * kKiB;
/// In the arena a chunk only bounds the time between two breathers.
constexpr std::size_t kArenaPartBytes = kMiB;
/// The least that Range::part() can give, in the widest partial results.
constexpr std::size_t kSmallestPartBytes = Range::kGrain * 16;

}  // namespace

Allreduce::Allreduce(Network& network, const Host& host) : scratch_(kOneStepLimit) {
  if (host.spans_hosts()) exchange_.emplace(network, host, host.slot_size() / Exchange::kDepth);
}

std::shared_ptr<void> Allreduce::buffer_owner() const {
  return exchange_ ? exchange_->buffer_owner() : nullptr;
}

Task Allreduce::run(Team& team, const Reduction& reduction, const Pieces& pieces, bool in_arena) {
  team_ = &team;
  pieces_ = &pieces;
  depth_ = team.spans_hosts() ? Exchange::kDepth : 2;
  chunk_bytes_ = team.slot_size() / depth_;
  lanes_ = std::min<int>(team.layout().smallest_host(), chunk_bytes_ / kSmallestPartBytes);
  exchanges_ = team.spans_hosts() && team.local_rank() < lanes_;
  sources_.resize(team.local_size());
  // A rank alone on its host finds all inputs and outputs where they lie, too.
  in_arena_ = (in_arena || team.local_size() == 1) && !pieces.compressed();
  if (team.spans_hosts()) {
    reducer_.emplace(reduction, team.layout(), Stage::WithinHost);
    if (exchanges_) exchange_->prepare(team, reduction);
    cut_into_chunks(chunk_bytes_ / reducer_->partial_size());
  } else {
    reducer_.emplace(reduction, team_->layout(), Stage::Whole);
    const std::size_t bytes = pieces.all().size() * pieces.element_size();
    if (team_->local_size() > 1 && bytes * team_->local_size() <= kOneStepLimit)
      return in_one_step();
    chunk_bytes_ = std::min(chunk_bytes_, kPartBytes * lanes_);
    cut_into_chunks((in_arena_ ? kArenaPartBytes * lanes_ : chunk_bytes_) / pieces.element_size());
  }
  return in_chunks();
}

// Parts have the same length in all chunks, even in a short last one, so each lane keeps its room.
void Allreduce::cut_into_chunks(std::size_t most_elements) {
  const std::size_t longest_part = most_elements / lanes_ / Range::kGrain * Range::kGrain;
  chunks_ = divide_up(pieces_->all().size(), longest_part * lanes_);
  const auto parts = static_cast<int>(std::max<std::size_t>(chunks_, 1) * lanes_);
  part_elements_ = pieces_->all().part(0, parts).size();
}

Task Allreduce::in_one_step() {
  co_await team_->all_arrived();
  pieces_->read(pieces_->all(), team_->slot(team_->local_rank()));
  team_->arrive();
  co_await team_->all_arrived();
  pieces_->for_each(pieces_->all(), [&](const Pieces::Span& span) {
    for (int local = 0; local < team_->local_size(); ++local) {
      sources_[local] = team_->slot(local) + span.position * pieces_->element_size();
    }
    std::byte* const output = pieces_->compressed()
                                  ? scratch_.data() + span.position * pieces_->element_size()
                                  : pieces_->output(span);
    (*reducer_)(sources_, {&output, 1}, span.elements);
  });
  if (pieces_->compressed()) pieces_->write(pieces_->all(), scratch_.data());
  team_->arrive();
}

// Step s stages chunk s, reduces chunk s - 1, and collects chunk s - depth. The ranks meet between
// steps, so that a slot's oldest chunk has been read when its room is taken again. In the arena
// there is nothing to stage or collect, and they meet only at the start and the end.
Task Allreduce::in_chunks() {
  co_await team_->all_arrived();
  if (in_arena_) publish_placements();
  const std::size_t last_step = chunks_ + depth_ - 1;
  for (std::size_t step = 0; step <= last_step; ++step) {
    if (!in_arena_) collect_and_stage(step);
    // A difference below zero wraps round, and so fails the comparison too.
    if (team_->local_rank() < lanes_ && step - 1 < chunks_) reduce(step - 1);
    if (exchanges_) co_await across_hosts(step);

    if (!in_arena_ || step == 0 || step == last_step) team_->arrive();
    if (step < last_step || in_arena_) co_await team_->all_arrived();
    if (step > 0 && step < chunks_) co_await Breather{};
  }
}

// Each hop has a step to itself, so the network works while the next chunk is reduced.
Task Allreduce::across_hosts(std::size_t step) {
  const int self = team_->local_rank();
  if (const std::size_t chunk = step - 1; chunk < chunks_) {
    const Range part = part_of(chunk, self);
    const std::byte* const input = input_as_partial(part);
    exchange_->scatter(chunk, input == nullptr ? exchange_->partial(chunk) : input, part.size());
  }
  if (const std::size_t chunk = step - 2; chunk < chunks_) {
    co_await exchange_->sum(chunk, in_slot(self, chunk, part_of(chunk, self).begin));
  }
  if (const std::size_t chunk = step - 3; chunk < chunks_) {
    co_await exchange_->finish(chunk);
    deliver(chunk);
  }
}

/// A rank that is alone on its host can send a tensor's elements from where they lie. Results never
/// arrive there: after a failure, the network might write to a tensor that has been freed.
const std::byte* Allreduce::input_as_partial(Range part) const {
  if (!exchanges_ || team_->local_size() > 1 || pieces_->compressed() || !reducer_->keeps_values())
    return nullptr;
  const std::byte* input = nullptr;
  pieces_->for_each(part, [&](const Pieces::Span& span) {
    if (span.elements == part.size()) input = pieces_->input(span);
  });
  return input;
}

void Allreduce::publish_placements() {
  if (team_->local_size() == 1) return;
  const std::byte* base = team_->arena_base(team_->local_rank());
  Segment::Placement* placement = team_->segment(team_->local_rank()).placements.data();
  for (const Pieces::Tensor& tensor : pieces_->tensors()) {
    *placement++ = {static_cast<std::uint64_t>(tensor.input - base),
                    static_cast<std::uint64_t>(tensor.output - base)};
  }
}

// The two chunks have the same room. A lane reads its own part from the tensor.
void Allreduce::collect_and_stage(std::size_t step) {
  for (int lane = 0; lane < lanes_; ++lane) {
    if (lane == team_->local_rank()) continue;
    pieces_->trade(step < depth_ ? Range{} : part_of(step - depth_, lane), part_of(step, lane),
                   in_slot(team_->local_rank(), step, (step * lanes_ + lane) * part_elements_));
  }
}

void Allreduce::reduce(std::size_t chunk) {
  if (pieces_->compressed()) return reduce_compressed(chunk);
  const int self = team_->local_rank();
  const Range part = part_of(chunk, self);
  if (input_as_partial(part) != nullptr) return;
  pieces_->for_each(part, [&](const Pieces::Span& span) {
    for (int local = 0; local < team_->local_size(); ++local) {
      if (local == self) {
        sources_[local] = pieces_->input(span);
      } else if (in_arena_) {
        const Segment::Placement& placement = team_->segment(local).placements[span.tensor];
        sources_[local] = team_->arena_base(local) + placement.input + span.offset;
      } else {
        sources_[local] = in_slot(local, chunk, span.position);
      }
    }
    if (exchanges_) {
      const std::size_t offset = (span.position - part.begin) * reducer_->partial_size();
      targets_.assign(1, exchange_->partial(chunk) + offset);
    } else {
      targets_.assign(1, pieces_->output(span));
      aim_at_neighbours(chunk, span);
    }
    (*reducer_)(sources_, targets_, span.elements);
  });
}

// The lane's own part must be rounded like the others.
void Allreduce::reduce_compressed(std::size_t chunk) {
  const Range part = part_of(chunk, team_->local_rank());
  if (part.size() == 0) return;
  std::byte* const own = in_slot(team_->local_rank(), chunk, part.begin);
  pieces_->read(part, own);
  for (int local = 0; local < team_->local_size(); ++local) {
    sources_[local] = in_slot(local, chunk, part.begin);
  }
  targets_.assign(1, exchanges_ ? exchange_->partial(chunk) : own);
  if (!exchanges_) aim_at_neighbours(chunk, {.position = part.begin});
  (*reducer_)(sources_, targets_, part.size());
  if (!exchanges_) pieces_->write(part, own);
}

void Allreduce::deliver(std::size_t chunk) {
  const int self = team_->local_rank();
  const Range part = part_of(chunk, self);
  std::byte* const result = in_slot(self, chunk, part.begin);
  if (exchange_->is_direct(chunk) && !pieces_->compressed()) {
    return pieces_->for_each(part, [&](const Pieces::Span& span) {
      targets_.assign(1, pieces_->output(span));
      aim_at_neighbours(chunk, span);
      const std::size_t first = span.position - part.begin;
      exchange_->fold(chunk, {first, first + span.elements}, targets_);
    });
  }
  if (exchange_->is_direct(chunk)) exchange_->fold(chunk, {0, part.size()}, {&result, 1});
  pieces_->write(part, result);
  pieces_->for_each(part, [&](const Pieces::Span& span) {
    targets_.clear();
    aim_at_neighbours(chunk, span);
    for (std::byte* target : targets_) {
      std::memcpy(target, in_slot(self, chunk, span.position),
                  span.elements * pieces_->element_size());
    }
  });
}

/// Adds to `targets_` where the host's other ranks get a result.
///
/// In a slot it replaces what they staged, so each cache line goes to the lane and back with a
/// single owner. Overwriting lines that another core has only read is up to seven times slower.
void Allreduce::aim_at_neighbours(std::size_t chunk, const Pieces::Span& span) {
  for (int local = 0; local < team_->local_size(); ++local) {
    if (local == team_->local_rank()) continue;
    if (in_arena_) {
      const Segment::Placement& placement = team_->segment(local).placements[span.tensor];
      targets_.push_back(team_->arena_base(local) + placement.output + span.offset);
    } else {
      targets_.push_back(in_slot(local, chunk, span.position));
    }
  }
}

Range Allreduce::part_of(std::size_t chunk, int lane) const {
  return pieces_->all().chunk(chunk * lanes_ + lane, part_elements_);
}

std::byte* Allreduce::in_slot(int local, std::size_t chunk, std::size_t position) const {
  return team_->slot(local) + chunk % depth_ * chunk_bytes_ +
         (position - chunk * lanes_ * part_elements_) * pieces_->element_size();
}

}  // namespace roundel::detail
