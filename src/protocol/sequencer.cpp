#include "protocol/sequencer.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

// With ever-new scales, the search for a batch to join would otherwise grow without bound.
constexpr std::size_t kMaxOpenBatches = 16;

std::size_t bytes_of(const Vote& vote) {
  const auto& tensors = vote.signature.tensors;
  std::size_t bytes = 0;
  if (vote.extents.empty()) {
    for (const TensorType& tensor : tensors) bytes += tensor.bytes();
  }
  for (const Extent& extent : vote.extents) {
    for (std::size_t index = 0; index < extent.rows.size(); ++index) {
      bytes += extent.rows[index] * tensors[index % tensors.size()].bytes();
    }
  }
  return bytes;
}

/// Why the operation cannot run, or nothing.
std::string objection_to(const Vote& vote) {
  if (!vote.factions.empty()) return describe_mismatch(vote.key, vote.factions);
  const Action& action = vote.signature.action;
  if (action.collective == Collective::Broadcast &&
      std::binary_search(vote.absent.begin(), vote.absent.end(), action.root)) {
    return fmt::format("{} cannot complete: its root, rank {}, has joined",
                       describe_operation(action.collective, vote.key), action.root);
  }
  return {};
}

}  // namespace

void Sequencer::add(Vote&& vote) {
  std::sort(vote.absent.begin(), vote.absent.end());
  if (std::string objection = objection_to(vote); !objection.empty()) {
    decisions_.emplace_back(Rejection{vote.key, std::move(objection), vote.absent});
    return;
  }
  Batch::Entry& entry = batch_for(vote).entries.emplace_back();
  entry.key = std::move(vote.key);
  entry.last = vote.last;
  std::sort(vote.extents.begin(), vote.extents.end(),
            [](const Extent& left, const Extent& right) { return left.rank < right.rank; });
  for (const Extent& extent : vote.extents) {
    entry.rows.insert(entry.rows.end(), extent.rows.begin(), extent.rows.end());
  }
}

void Sequencer::add(Decision decision) {
  decisions_.push_back(std::move(decision));
  open_.clear();
}

Batch& Sequencer::batch_for(Vote& vote) {
  const std::size_t bytes = bytes_of(vote);
  const auto open = std::find_if(open_.begin(), open_.end(), [&](const Open& other) {
    const auto& batch = std::get<Batch>(decisions_[other.index]);
    return other.action == vote.signature.action && batch.in_arena == vote.in_arena &&
           batch.absent == vote.absent && scope_of(batch.entries.front().key) == scope_of(vote.key);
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
  open_.push_back({vote.signature.action, bytes, decisions_.size()});
  return std::get<Batch>(decisions_.emplace_back(Batch{{}, vote.in_arena, std::move(vote.absent)}));
}

void Sequencer::clear() {
  decisions_.clear();
  open_.clear();
}

}  // namespace roundel::detail
