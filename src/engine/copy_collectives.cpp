#include "engine/copy_collectives.hpp"

#include <numeric>

#include "engine/device/allocator.hpp"
#include "engine/outputs.hpp"

namespace roundel::detail {
namespace {

/// How many rows this rank receives for tensor `index` of the batch's entry.
std::int64_t received_rows(const BatchContext& context, std::size_t entry, std::size_t index) {
  const std::vector<std::int64_t>& rows = context.batch.entries[entry].rows;
  // Each rank has sent a count for each tensor of an allgather, or each member of an alltoall.
  const std::size_t stride = rows.size() / context.group.size();
  const bool gathers = context.action().collective == Collective::Allgather;
  std::int64_t total = 0;
  for (std::size_t at = gathers ? index : context.position_of(context.group.rank());
       at < rows.size(); at += stride)
    total += rows[at];
  return total;
}

std::byte* past(std::byte* output, std::size_t bytes) {
  return output == nullptr ? nullptr : output + bytes;
}

}  // namespace

Task allocate_callers_outputs(BatchContext context) {
  std::vector<Operation*> operations;
  std::vector<std::vector<Tensor>> wanted;
  for (std::size_t entry = 0; entry < context.operations.size(); ++entry) {
    Operation& operation = *context.operations[entry];
    if (!operation.allocates_outputs || operation.device().allocator == nullptr) continue;
    operation.allocates_outputs = false;
    operations.push_back(&operation);
    wanted.emplace_back(operation.outputs.begin(), operation.outputs.end());
    for (std::size_t index = 0; Tensor& output : wanted.back())
      output.shape.front() = received_rows(context, entry, index++);
  }
  if (operations.empty()) co_return;
  auto allocated = allocate_in_background(
      [device = operations.front()->dependency->context()] { device->prepare_thread(); },
      std::move(wanted));
  co_await Until(
      [&] { return allocated.back().wait_for(Time::zero()) == std::future_status::ready; });
  for (std::size_t at = 0; Operation* operation : operations) {
    try {
      for (std::size_t index = 0; Tensor& output : allocated[at++].get())
        operation->outputs[index++] = operation->dependency->adopt(std::move(output));
    } catch (const Error& error) {
      fail_on_this_rank(*operation, error);
    }
  }
}

Task CopyCollectives::broadcast_allgather(const BatchContext& context) {
  if (context.device != nullptr) return context.device->broadcast_allgather(sources_);
  return broadcast_allgather_.run(context.group, sources_);
}

Task CopyCollectives::broadcast(const BatchContext& context) {
  sources_.resize(1);
  BroadcastAllgather::Source& root = sources_.front();
  root.rank = context.group.rank_of(context.action().root);
  root.fused.reset();
  context.for_each_tensor([&](const Operation::Input& input, std::byte* output, const TensorType&) {
    root.fused.add(input.data, output, input.bytes);
  });
  return broadcast_allgather(context);
}

Task CopyCollectives::allgather(const BatchContext& context) {
  sources_.resize(context.group.size());
  for (int rank = 0; BroadcastAllgather::Source& source : sources_) {
    source.rank = rank++;
    source.fused.reset();
  }
  for (std::size_t entry = 0; entry < context.operations.size(); ++entry)
    add_to_allgather(context, entry);
  return broadcast_allgather(context);
}

void CopyCollectives::add_to_allgather(const BatchContext& context, std::size_t entry) {
  Operation& operation = *context.operations[entry];
  const std::vector<std::int64_t>& rows = context.batch.entries[entry].rows;
  const std::size_t tensors = operation.inputs.size();
  for (std::size_t index = 0; index < tensors; ++index) {
    const std::size_t row_bytes = operation.signature.tensors[index].bytes();
    std::int64_t before_own = 0;
    for (int rank = 0; rank < context.group.rank(); ++rank)
      before_own += rows[rank * tensors + index];
    std::byte* output = prepare_output(operation, index, received_rows(context, entry, index),
                                       before_own * row_bytes);
    for (BroadcastAllgather::Source& source : sources_) {
      const std::size_t bytes = rows[source.rank * tensors + index] * row_bytes;
      source.fused.add(operation.inputs[index].data, output, bytes);
      output = past(output, bytes);
    }
  }
}

Task CopyCollectives::alltoall(const BatchContext& context) {
  for (std::vector<FusedView>* payloads : {&outgoing_, &incoming_}) {
    payloads->resize(context.group.size());
    for (FusedView& payload : *payloads) payload.reset();
  }
  // Indexed by source rank and then by member.
  std::vector<std::size_t> bytes(context.group.size() * context.members.size());
  for (std::size_t entry = 0; const Operation* operation : context.operations) {
    const std::vector<std::int64_t>& rows = context.batch.entries[entry].rows;
    const std::size_t row_bytes = operation->signature.tensors.front().bytes();
    for (std::size_t pair = 0; pair < bytes.size(); ++pair) bytes[pair] += rows[pair] * row_bytes;
    add_to_alltoall(context, entry++);
  }
  if (context.device != nullptr) return context.device->alltoall(outgoing_, incoming_);
  const std::size_t longest = *std::max_element(bytes.begin(), bytes.end());
  return alltoall_.run(context.group,
                       {outgoing_, longest, context.operations.size(), context.batch.in_arena},
                       incoming_);
}

void CopyCollectives::add_to_alltoall(const BatchContext& context, std::size_t entry) {
  Operation& operation = *context.operations[entry];
  const std::vector<std::int64_t>& rows = context.batch.entries[entry].rows;
  const ActiveGroup& group = context.group;
  const std::size_t members = context.members.size();
  const std::size_t row_bytes = operation.signature.tensors.front().bytes();
  const auto sent = operation.rows;
  operation.rows.assign(members, 0);
  std::vector<std::int64_t> starts(members);
  std::exclusive_scan(sent.begin(), sent.end(), starts.begin(), std::int64_t{0});
  const std::size_t own = context.position_of(group.rank());
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::size_t position = context.position_of(rank);
    outgoing_[rank].add(operation.inputs.front().data + starts[position] * row_bytes, nullptr,
                        sent[position] * row_bytes);
    operation.rows[position] = rows[rank * members + own];
  }

  std::byte* output = prepare_output(operation, 0, received_rows(context, entry, 0), 0);
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::size_t bytes = rows[rank * members + own] * row_bytes;
    incoming_[rank].add(nullptr, output, bytes);
    output = past(output, bytes);
  }
}

}  // namespace roundel::detail
