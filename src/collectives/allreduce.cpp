#include "collectives/allreduce.hpp"

#include <algorithm>
#include <cstring>

namespace roundel::detail {
namespace {

/// Up to this many bytes on the whole host, each rank reduces everything, which saves one barrier.
constexpr std::size_t kOneStepLimit = 16 * kKiB;
/// The size of one owner's part of a chunk: small enough to stay in that core's cache from staging
/// to collecting.
constexpr std::size_t kPartBytes = 64 * kKiB;
/// In the arena nothing is staged, so the part size only bounds the time between two yields.
constexpr std::size_t kArenaPartBytes = kMiB;
/// The smallest part that Range::part() can return, for the widest type of partial result.
constexpr std::size_t kSmallestPartBytes = Range::kGrain * 16;

}  // namespace

Allreduce::Allreduce(Network& network, const Host& host) : scratch_(kOneStepLimit) {
  if (host.spans_hosts())
    inter_host_.emplace(network, host, host.staging_size() / InterHostAllreduce::kDepth);
}

std::shared_ptr<void> Allreduce::buffer_owner() const {
  return inter_host_ ? inter_host_->buffer_owner() : nullptr;
}

Task Allreduce::run(ActiveGroup& group, const Reduction& reduction, const FusedView& fused,
                    bool in_arena) {
  group_ = &group;
  fused_ = &fused;
  depth_ = group.spans_hosts() ? InterHostAllreduce::kDepth : 2;
  chunk_bytes_ = group.staging_size() / depth_;
  owners_ = std::min<int>(group.layout().smallest_host(), chunk_bytes_ / kSmallestPartBytes);
  exchanges_ = group.spans_hosts() && group.local_rank() < owners_;
  sources_.resize(group.local_size());
  // A rank that is alone on its host can also use all inputs and outputs in place.
  in_arena_ = (in_arena || group.local_size() == 1) && !fused.compressed();
  if (group.spans_hosts()) {
    reducer_.emplace(reduction, group.layout(), Stage::WithinHost);
    if (exchanges_) inter_host_->prepare(group, reduction);
    cut_into_chunks(chunk_bytes_ / reducer_->partial_size());
  } else {
    reducer_.emplace(reduction, group_->layout(), Stage::Whole);
    const std::size_t bytes = fused.all().size() * fused.element_size();
    if (group_->local_size() > 1 && bytes * group_->local_size() <= kOneStepLimit)
      return in_one_step();
    chunk_bytes_ = std::min(chunk_bytes_, kPartBytes * owners_);
    cut_into_chunks((in_arena_ ? kArenaPartBytes * owners_ : chunk_bytes_) / fused.element_size());
  }
  return in_chunks();
}

// Parts have the same length in all chunks, even in a short last one, so each owner always uses the
// same range of the staging buffers.
void Allreduce::cut_into_chunks(std::size_t most_elements) {
  const std::size_t longest_part = most_elements / owners_ / Range::kGrain * Range::kGrain;
  chunks_ = divide_up(fused_->all().size(), longest_part * owners_);
  const auto parts = static_cast<int>(std::max<std::size_t>(chunks_, 1) * owners_);
  part_elements_ = fused_->all().part(0, parts).size();
}

Task Allreduce::in_one_step() {
  co_await group_->all_arrived();
  fused_->read(fused_->all(), group_->staging_buffer(group_->local_rank()));
  group_->arrive();
  co_await group_->all_arrived();
  fused_->for_each(fused_->all(), [&](const FusedView::Span& span) {
    for (int local = 0; local < group_->local_size(); ++local) {
      sources_[local] = group_->staging_buffer(local) + span.position * fused_->element_size();
    }
    std::byte* const output = fused_->compressed()
                                  ? scratch_.data() + span.position * fused_->element_size()
                                  : fused_->output(span);
    (*reducer_)(sources_, {&output, 1}, span.elements);
  });
  if (fused_->compressed()) fused_->write(fused_->all(), scratch_.data());
  group_->arrive();
}

// Step s stages chunk s, reduces chunk s - 1, and collects chunk s - depth. The ranks synchronize
// between steps, so that the oldest chunk in a staging buffer has been read before it is
// overwritten. In the arena there is nothing to stage or collect, so they synchronize only at the
// start and the end.
Task Allreduce::in_chunks() {
  co_await group_->all_arrived();
  if (in_arena_) publish_locations();
  const std::size_t last_step = chunks_ + depth_ - 1;
  for (std::size_t step = 0; step <= last_step; ++step) {
    if (!in_arena_) collect_and_stage(step);
    // The subtraction is unsigned, so a negative result wraps around and fails the comparison.
    if (group_->local_rank() < owners_ && step - 1 < chunks_) reduce(step - 1);
    if (exchanges_) co_await across_hosts(step);

    if (!in_arena_ || step == 0 || step == last_step) group_->arrive();
    if (step < last_step || in_arena_) co_await group_->all_arrived();
    if (step > 0 && step < chunks_) co_await Yield{};
  }
}

// Each network hop takes its own step, so that it overlaps with reducing the next chunk.
Task Allreduce::across_hosts(std::size_t step) {
  const int self = group_->local_rank();
  if (const std::size_t chunk = step - 1; chunk < chunks_) {
    const Range part = part_of(chunk, self);
    const std::byte* const input = input_as_partial(part);
    inter_host_->scatter(chunk, input == nullptr ? inter_host_->partial(chunk) : input,
                         part.size());
  }
  if (const std::size_t chunk = step - 2; chunk < chunks_) {
    co_await inter_host_->sum(chunk, in_staging(self, chunk, part_of(chunk, self).begin));
  }
  if (const std::size_t chunk = step - 3; chunk < chunks_) {
    co_await inter_host_->finish(chunk);
    deliver(chunk);
  }
}

/// A rank that is alone on its host can send straight from the input tensor. Results are never
/// received straight into a tensor: after a failure, the network might write to one that has been
/// freed.
const std::byte* Allreduce::input_as_partial(Range part) const {
  if (!exchanges_ || group_->local_size() > 1 || fused_->compressed() || !reducer_->keeps_values())
    return nullptr;
  const std::byte* input = nullptr;
  fused_->for_each(part, [&](const FusedView::Span& span) {
    if (span.elements == part.size()) input = fused_->input(span);
  });
  return input;
}

void Allreduce::publish_locations() {
  if (group_->local_size() == 1) return;
  const std::byte* base = group_->arena_base(group_->local_rank());
  Segment::ArenaLocation* location = group_->segment(group_->local_rank()).locations.data();
  for (const FusedView::Tensor& tensor : fused_->tensors()) {
    *location++ = {static_cast<std::uint64_t>(tensor.input - base),
                   static_cast<std::uint64_t>(tensor.output - base)};
  }
}

// The chunk being collected and the one being staged use the same range of the staging buffer. An
// owner does not stage its own part, but reads it from the tensor.
void Allreduce::collect_and_stage(std::size_t step) {
  for (int owner = 0; owner < owners_; ++owner) {
    if (owner == group_->local_rank()) continue;
    fused_->swap_copy(
        step < depth_ ? Range{} : part_of(step - depth_, owner), part_of(step, owner),
        in_staging(group_->local_rank(), step, (step * owners_ + owner) * part_elements_));
  }
}

void Allreduce::reduce(std::size_t chunk) {
  if (fused_->compressed()) return reduce_compressed(chunk);
  const int self = group_->local_rank();
  const Range part = part_of(chunk, self);
  if (input_as_partial(part) != nullptr) return;
  fused_->for_each(part, [&](const FusedView::Span& span) {
    for (int local = 0; local < group_->local_size(); ++local) {
      if (local == self) {
        sources_[local] = fused_->input(span);
      } else if (in_arena_) {
        const Segment::ArenaLocation& location = group_->segment(local).locations[span.tensor];
        sources_[local] = group_->arena_base(local) + location.input + span.offset;
      } else {
        sources_[local] = in_staging(local, chunk, span.position);
      }
    }
    if (exchanges_) {
      const std::size_t offset = (span.position - part.begin) * reducer_->partial_size();
      targets_.assign(1, inter_host_->partial(chunk) + offset);
    } else {
      targets_.assign(1, fused_->output(span));
      add_neighbour_targets(chunk, span);
    }
    (*reducer_)(sources_, targets_, span.elements);
  });
}

// The owner's own part must be rounded like the other ranks' parts.
void Allreduce::reduce_compressed(std::size_t chunk) {
  const Range part = part_of(chunk, group_->local_rank());
  if (part.size() == 0) return;
  std::byte* const own = in_staging(group_->local_rank(), chunk, part.begin);
  fused_->read(part, own);
  for (int local = 0; local < group_->local_size(); ++local) {
    sources_[local] = in_staging(local, chunk, part.begin);
  }
  targets_.assign(1, exchanges_ ? inter_host_->partial(chunk) : own);
  if (!exchanges_) add_neighbour_targets(chunk, {.position = part.begin});
  (*reducer_)(sources_, targets_, part.size());
  if (!exchanges_) fused_->write(part, own);
}

void Allreduce::deliver(std::size_t chunk) {
  const int self = group_->local_rank();
  const Range part = part_of(chunk, self);
  std::byte* const result = in_staging(self, chunk, part.begin);
  if (inter_host_->is_direct(chunk) && !fused_->compressed()) {
    return fused_->for_each(part, [&](const FusedView::Span& span) {
      targets_.assign(1, fused_->output(span));
      add_neighbour_targets(chunk, span);
      const std::size_t first = span.position - part.begin;
      inter_host_->fold(chunk, {first, first + span.elements}, targets_);
    });
  }
  if (inter_host_->is_direct(chunk)) inter_host_->fold(chunk, {0, part.size()}, {&result, 1});
  fused_->write(part, result);
  fused_->for_each(part, [&](const FusedView::Span& span) {
    targets_.clear();
    add_neighbour_targets(chunk, span);
    for (std::byte* target : targets_) {
      std::memcpy(target, in_staging(self, chunk, span.position),
                  span.elements * fused_->element_size());
    }
  });
}

/// Adds to `targets_` the addresses at which the host's other ranks receive a result.
///
/// In a staging buffer the result overwrites what that rank staged, so each cache line goes to the
/// part's owner and back, and only one core holds it at a time. Overwriting lines that another core
/// has only read is up to seven times slower.
void Allreduce::add_neighbour_targets(std::size_t chunk, const FusedView::Span& span) {
  for (int local = 0; local < group_->local_size(); ++local) {
    if (local == group_->local_rank()) continue;
    if (in_arena_) {
      const Segment::ArenaLocation& location = group_->segment(local).locations[span.tensor];
      targets_.push_back(group_->arena_base(local) + location.output + span.offset);
    } else {
      targets_.push_back(in_staging(local, chunk, span.position));
    }
  }
}

Range Allreduce::part_of(std::size_t chunk, int owner) const {
  return fused_->all().chunk(chunk * owners_ + owner, part_elements_);
}

std::byte* Allreduce::in_staging(int local, std::size_t chunk, std::size_t position) const {
  return group_->staging_buffer(local) + chunk % depth_ * chunk_bytes_ +
         (position - chunk * owners_ * part_elements_) * fused_->element_size();
}

}  // namespace roundel::detail
