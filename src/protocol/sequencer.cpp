#include "protocol/sequencer.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

// If the scale factors never repeat, the search for a batch to fuse into would otherwise grow
// without bound.
constexpr std::size_t kMaxOpenBatches = 16;

std::size_t bytes_of(const ReadyRequest& request) {
  const auto& tensors = request.signature.tensors;
  std::size_t bytes = 0;
  if (request.extents.empty()) {
    for (const TensorType& tensor : tensors) bytes += tensor.bytes();
  }
  for (const Extent& extent : request.extents) {
    for (std::size_t index = 0; index < extent.rows.size(); ++index) {
      bytes += extent.rows[index] * tensors[index % tensors.size()].bytes();
    }
  }
  return bytes;
}

/// Returns why the operation cannot run, or an empty string.
std::string why_invalid(const ReadyRequest& request) {
  if (!request.mismatch_groups.empty())
    return describe_mismatch(request.key, request.mismatch_groups);
  const Action& action = request.signature.action;
  if (action.collective == Collective::Broadcast &&
      std::binary_search(request.absent.begin(), request.absent.end(), action.root)) {
    return fmt::format("{} cannot complete: its root, rank {}, has joined",
                       describe_operation(action.collective, request.key), action.root);
  }
  return {};
}

}  // namespace

void Sequencer::add(ReadyRequest&& request) {
  if (std::string error_text = why_invalid(request); !error_text.empty()) {
    decisions_.emplace_back(Rejection{request.key, std::move(error_text), request.absent});
    return;
  }
  Batch::Entry& entry = batch_for(request).entries.emplace_back();
  entry.key = std::move(request.key);
  entry.last = request.last;
  std::sort(request.extents.begin(), request.extents.end(),
            [](const Extent& left, const Extent& right) { return left.rank < right.rank; });
  for (const Extent& extent : request.extents) {
    entry.rows.insert(entry.rows.end(), extent.rows.begin(), extent.rows.end());
  }
}

void Sequencer::add(Decision decision) {
  decisions_.push_back(std::move(decision));
  open_.clear();
}

Batch& Sequencer::batch_for(ReadyRequest& request) {
  const std::size_t bytes = bytes_of(request);
  const auto open = std::find_if(open_.begin(), open_.end(), [&](const OpenBatch& other) {
    const auto& batch = std::get<Batch>(decisions_[other.index]);
    return other.action == request.signature.action && batch.in_arena == request.in_arena &&
           batch.absent == request.absent &&
           scope_of(batch.entries.front().key) == scope_of(request.key);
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
  open_.push_back({request.signature.action, bytes, decisions_.size()});
  return std::get<Batch>(
      decisions_.emplace_back(Batch{{}, request.in_arena, std::move(request.absent)}));
}

void Sequencer::clear() {
  decisions_.clear();
  open_.clear();
}

}  // namespace roundel::detail
