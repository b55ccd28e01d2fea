#include "collectives/broadcast_allgather.hpp"

#include <algorithm>
#include <span>

namespace roundel::detail {
namespace {

/// On one host, a buffer this small stays in the cache between being written and being read.
constexpr std::size_t kLocalBufferBytes = 512 * kKiB;

}  // namespace

void BroadcastAllgather::prepare(ActiveGroup& group) {
  group_ = &group;
  hosts_ = group.layout().host_count();
  own_host_ = group.host();
  depth_ = group.spans_hosts() ? kMaxDepth : 2;
  buffer_bytes_ = group.staging_size() / depth_;
  if (!group.spans_hosts()) buffer_bytes_ = std::min(buffer_bytes_, kLocalBufferBytes);
  for (std::size_t index = 0; index < depth_; ++index) {
    rounds_[index].buffer = group.staging_buffer(0) + index * buffer_bytes_;
  }
}

// Step s writes round s and reads round s - (depth - 1). A host's ranks synchronize between steps.
Task BroadcastAllgather::run(ActiveGroup& group, std::vector<Source>& sources) {
  prepare(group);
  const Layout& layout = group_->layout();
  std::sort(sources.begin(), sources.end(), [&](const Source& left, const Source& right) {
    return std::pair(layout.host_of(left.rank), left.rank) <
           std::pair(layout.host_of(right.rank), right.rank);
  });
  planned_ = 0;
  const std::size_t lag = depth_ - 1;
  std::size_t rounds = 0;
  for (std::size_t step = 0; step < rounds + lag; ++step) {
    co_await group_->all_arrived();
    if (step == rounds && plan(rounds_[step % depth_], sources)) write(rounds_[rounds++ % depth_]);
    if (group_->spans_hosts() && group_->local_rank() == 0) co_await across_hosts(step, rounds);
    // The subtraction is unsigned, so a negative result wraps around and fails the comparison.
    if (step - lag < rounds) read(rounds_[(step - lag) % depth_]);
    group_->arrive();
    if (step > 0 && step < rounds) co_await Yield{};
  }
}

bool BroadcastAllgather::plan(Round& round, const std::vector<Source>& sources) {
  const auto unfinished = [&](const Source& source) { return source.fused.all().end > planned_; };
  const auto count = std::count_if(sources.begin(), sources.end(), unfinished);
  if (count == 0) return false;

  const std::size_t quota = buffer_bytes_ / static_cast<std::size_t>(count);
  round.regions.clear();
  std::size_t offset = 0;
  for (const Source& source : sources) {
    if (!unfinished(source)) continue;
    const Range bytes{planned_, std::min(planned_ + quota, source.fused.all().end)};
    round.regions.push_back({&source, bytes, offset});
    offset += bytes.size();
  }
  planned_ += quota;
  const int first_host = group_->layout().host_of(round.regions.front().source->rank);
  const int last_host = group_->layout().host_of(round.regions.back().source->rank);
  round.only_host = first_host == last_host ? first_host : -1;
  return true;
}

void BroadcastAllgather::write(const Round& round) const {
  for (const Region& region : round.regions) {
    if (region.source->rank != group_->rank()) continue;
    const FusedView& fused = region.source->fused;
    if (group_->layout().size() > 1)
      fused.publish(region.bytes, round.buffer + region.buffer_offset);
    fused.for_each(region.bytes, [&](const FusedView::Span& span) {
      const FusedView::Tensor& tensor = fused.tensors()[span.tensor];
      if (tensor.output == nullptr || tensor.output == tensor.input) return;
      fused.copy_out(span, fused.input(span));
    });
  }
}

void BroadcastAllgather::read(const Round& round) const {
  for (const Region& region : round.regions) {
    if (region.source->rank == group_->rank()) continue;
    region.source->fused.write(region.bytes, round.buffer + region.buffer_offset);
  }
}

Task BroadcastAllgather::across_hosts(std::size_t step, std::size_t rounds) {
  if (step - 1 < rounds) start_transfers(rounds_[(step - 1) % depth_]);
  if (step - 2 < rounds) {
    Round& round = rounds_[(step - 2) % depth_];
    co_await round.incoming.done(network_);
    if (round.only_host >= 0) forward(round);
  }
  if (step - 3 < rounds) co_await rounds_[(step - 3) % depth_].outgoing.done(network_);
}

// If the sources are on several hosts, each host sends its regions to all others. A single source
// host would have to send once for each receiver, so its buffer travels down a binary tree instead.
void BroadcastAllgather::start_transfers(Round& round) {
  const Layout& layout = group_->layout();
  for (auto first = round.regions.begin(); first != round.regions.end();) {
    const int host = layout.host_of(first->source->rank);
    const auto end = std::find_if(first, round.regions.end(), [&](const Region& region) {
      return layout.host_of(region.source->rank) != host;
    });
    const Region& last = *std::prev(end);
    const std::span bytes(round.buffer + first->buffer_offset,
                          round.buffer + last.buffer_offset + last.bytes.size());
    first = end;

    if (host != own_host_) {
      const int distance = (own_host_ - host + hosts_) % hosts_;
      const int sender = round.only_host < 0 ? host : (host + (distance - 1) / 2) % hosts_;
      round.incoming.receive(network_, leader_of(sender), bytes);
    } else if (round.only_host < 0) {
      for (int distance = 1; distance < hosts_; ++distance) {
        round.outgoing.send(network_, leader_of((host + distance) % hosts_), bytes);
      }
    }
  }
}

void BroadcastAllgather::forward(Round& round) {
  const Region& last = round.regions.back();
  const std::span bytes(round.buffer, last.buffer_offset + last.bytes.size());
  const int distance = (own_host_ - round.only_host + hosts_) % hosts_;
  for (int child = 2 * distance + 1; child <= 2 * distance + 2 && child < hosts_; ++child) {
    round.outgoing.send(network_, leader_of((round.only_host + child) % hosts_), bytes);
  }
}

}  // namespace roundel::detail
