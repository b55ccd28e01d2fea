#include "protocol/sequencer.hpp"

#include <algorithm>

#include "protocol/describe.hpp"

namespace roundel::detail {
namespace {

// With ever-new scales, the search for a batch to join would otherwise grow without bound.
constexpr std::size_t kMaxOpenBatches = 16;

std::size_t output_bytes(const Vote& vote) {
  if (vote.signature.collective == Collective::Barrier) return 0;
  std::size_t bytes = size_of(vote.signature.reduction.dtype);
  for (const std::int64_t extent : vote.signature.shape) bytes *= static_cast<std::size_t>(extent);
  if (vote.signature.collective != Collective::Allgather) return bytes;
  std::size_t rows = 0;
  for (const Extent& extent : vote.extents) rows += static_cast<std::size_t>(extent.rows);
  return rows * bytes;
}

}  // namespace

void Sequencer::add(Vote&& vote) {
  if (!vote.factions.empty()) {
    decisions_.emplace_back(Rejection{vote.name, describe_mismatch(vote.name, vote.factions)});
    return;
  }
  Batch::Entry& entry = batch_for(vote).entries.emplace_back();
  entry.name = std::move(vote.name);
  entry.rows.resize(vote.extents.size());
  for (const Extent& extent : vote.extents) entry.rows.at(extent.rank) = extent.rows;
}

Batch& Sequencer::batch_for(const Vote& vote) {
  const Signature& signature = vote.signature;
  // The other collectives only move bytes, so they fuse across dtypes.
  const Reduction reduction =
      signature.collective == Collective::Allreduce ? signature.reduction : Reduction{};
  const std::size_t bytes = output_bytes(vote);

  const auto open = std::find_if(open_.begin(), open_.end(), [&](const Open& other) {
    return other.collective == signature.collective && other.reduction == reduction &&
           other.root == signature.root && other.in_arena == vote.in_arena;
  });
  if (open != open_.end()) {
    auto& batch = std::get<Batch>(decisions_[open->index]);
    if (fusion_threshold_ > 0 && open->bytes + bytes <= fusion_threshold_ &&
        batch.entries.size() < kMaxBatchEntries) {
      open->bytes += bytes;
      return batch;
    }
    open_.erase(open);
  } else if (open_.size() == kMaxOpenBatches) {
    open_.erase(open_.begin());
  }
  open_.push_back(
      {signature.collective, reduction, signature.root, vote.in_arena, bytes, decisions_.size()});
  return std::get<Batch>(decisions_.emplace_back(Batch{.in_arena = vote.in_arena}));
}

void Sequencer::clear() {
  decisions_.clear();
  open_.clear();
}

}  // namespace roundel::detail
