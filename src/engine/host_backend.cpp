#include "engine/host_backend.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "engine/heap.hpp"
#include "protocol/describe.hpp"
#include "protocol/sequencer.hpp"

namespace roundel::detail {
namespace {

static_assert(Sequencer::kMaxBatchEntries <= Segment::kMaxPlacements);

/// The decision itself shows that all ranks have come.
Task barrier() { co_return; }

/// A rank without room for the output still passes its input on, so only its own operation fails.
void allocate_output(Operation& operation, const std::vector<std::int64_t>& rows) {
  Tensor& output = operation.output;
  output.shape.front() = std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
  try {
    output.owner = allocate_on_heap(byte_size(output));
    output.data = output.owner.get();
  } catch (const Error& error) {
    const std::string name = describe_operation(Collective::Allgather, operation.name);
    operation.error.emplace(error.code(), fmt::format("{}: {}", name, error.what()));
  }
}

}  // namespace

HostBackend::HostBackend(Network& network, Host& host)
    : network_(network), host_(host), allreduce_(network, host), spread_(network, host) {}

Task HostBackend::run(const Batch& batch, std::span<Operation* const> operations) {
  switch (operations.front()->signature.collective) {
    case Collective::Allreduce: return allreduce(batch, operations);
    case Collective::Broadcast: return broadcast(operations);
    case Collective::Allgather: return allgather(batch, operations);
    case Collective::Barrier: break;
  }
  return barrier();
}

void HostBackend::abandon() {
  network_.abandon(host_.slot_owner());
  network_.abandon(allreduce_.buffer_owner());
}

Task HostBackend::allreduce(const Batch& batch, std::span<Operation* const> operations) {
  const Reduction& reduction = operations.front()->signature.reduction;
  pieces_.reset(size_of(reduction.dtype));
  for (const Operation* operation : operations) {
    pieces_.add(operation->input, operation->output.data, operation->input_bytes);
  }
  return allreduce_.run(reduction, pieces_, batch.in_arena);
}

Task HostBackend::broadcast(std::span<Operation* const> operations) {
  sources_.resize(1);
  Spread::Source& root = sources_.front();
  root.rank = operations.front()->signature.root;
  root.pieces.reset(1);
  for (const Operation* operation : operations) {
    root.pieces.add(operation->input, operation->output.data, operation->input_bytes);
  }
  return spread_.run(sources_);
}

Task HostBackend::allgather(const Batch& batch, std::span<Operation* const> operations) {
  sources_.resize(host_.layout().size());
  for (int rank = 0; Spread::Source & source : sources_) {
    source.rank = rank++;
    source.pieces.reset(1);
  }
  for (std::size_t index = 0; index < operations.size(); ++index) {
    Operation& operation = *operations[index];
    const std::vector<std::int64_t>& rows = batch.entries[index].rows;
    allocate_output(operation, rows);

    std::size_t row_bytes = size_of(operation.output.dtype);
    for (const std::int64_t extent : operation.signature.shape) row_bytes *= extent;
    auto* output = static_cast<std::byte*>(operation.output.data);
    for (Spread::Source& source : sources_) {
      const std::size_t bytes = rows[source.rank] * row_bytes;
      source.pieces.add(operation.input, output, bytes);
      if (output != nullptr) output += bytes;
    }
  }
  return spread_.run(sources_);
}

}  // namespace roundel::detail
