#include "engine/copy_collectives.hpp"

#include <numeric>

#include "engine/tensor_checks.hpp"
#include "protocol/describe.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// Gives where the rows go. A rank that cannot take them still passes its input on, so only its own
/// operation fails; this is then null. The input may lie in the output, `own_offset` bytes in.
std::byte* prepare_output(Operation& operation, std::size_t index, std::int64_t rows,
                          std::size_t own_offset) {
  Tensor& output = operation.outputs[index];
  try {
    std::vector<std::int64_t> shape = output.shape;
    shape.front() = rows;
    if (operation.allocates_outputs) {
      output = operation.allocate(output.dtype, std::move(shape));
    } else {
      require_type(output, output.dtype, shape);
      const Operation::Input& input = operation.inputs[index];
      const Tensor bytes{const_cast<std::byte*>(input.data),
                         DType::UInt8,
                         {static_cast<std::int64_t>(input.bytes)}};
      require_apart_or_at(output, bytes, own_offset);
    }
    return static_cast<std::byte*>(output.data);
  } catch (const Error& error) {
    const std::string name = describe_operation(operation.action().collective, operation.key);
    operation.error.emplace(error.code(), fmt::format("{}: {}", name, error.what()));
    return nullptr;
  }
}

std::byte* past(std::byte* output, std::size_t bytes) {
  return output == nullptr ? nullptr : output + bytes;
}

}  // namespace

Task Movements::spread(const Assignment& assignment) {
  if (assignment.device != nullptr) return assignment.device->spread(sources_);
  return spread_.run(assignment.team, sources_);
}

Task Movements::broadcast(const Assignment& assignment) {
  sources_.resize(1);
  Spread::Source& root = sources_.front();
  root.rank = assignment.team.rank_of(assignment.action().root);
  root.pieces.reset();
  assignment.for_each_tensor(
      [&](const Operation::Input& input, std::byte* output, const TensorType&) {
        root.pieces.add(input.data, output, input.bytes);
      });
  return spread(assignment);
}

Task Movements::allgather(const Assignment& assignment) {
  sources_.resize(assignment.team.size());
  for (int rank = 0; Spread::Source& source : sources_) {
    source.rank = rank++;
    source.pieces.reset();
  }
  for (std::size_t index = 0; Operation* operation : assignment.operations) {
    add_to_allgather(assignment.team, *operation, assignment.batch.entries[index++].rows);
  }
  return spread(assignment);
}

void Movements::add_to_allgather(const Team& team, Operation& operation,
                                 std::span<const std::int64_t> rows) {
  const std::size_t tensors = operation.inputs.size();
  for (std::size_t index = 0; index < tensors; ++index) {
    const std::size_t row_bytes = operation.signature.tensors[index].bytes();
    std::int64_t total = 0;
    std::int64_t before_own = 0;
    for (int rank = 0; rank < team.size(); ++rank) {
      if (rank == team.rank()) before_own = total;
      total += rows[rank * tensors + index];
    }
    std::byte* output = prepare_output(operation, index, total, before_own * row_bytes);
    for (Spread::Source& source : sources_) {
      const std::size_t bytes = rows[source.rank * tensors + index] * row_bytes;
      source.pieces.add(operation.inputs[index].data, output, bytes);
      output = past(output, bytes);
    }
  }
}

Task Movements::alltoall(const Assignment& assignment) {
  for (std::vector<Pieces>* parcels : {&outgoing_, &incoming_}) {
    parcels->resize(assignment.team.size());
    for (Pieces& parcel : *parcels) parcel.reset();
  }
  // By source and member.
  std::vector<std::size_t> bytes(assignment.team.size() * assignment.members.size());
  for (std::size_t index = 0; Operation* operation : assignment.operations) {
    const std::vector<std::int64_t>& rows = assignment.batch.entries[index++].rows;
    const std::size_t row_bytes = operation->signature.tensors.front().bytes();
    for (std::size_t pair = 0; pair < bytes.size(); ++pair) bytes[pair] += rows[pair] * row_bytes;
    add_to_alltoall(assignment, *operation, rows);
  }
  if (assignment.device != nullptr) return assignment.device->alltoall(outgoing_, incoming_);
  const std::size_t longest = *std::max_element(bytes.begin(), bytes.end());
  return alltoall_.run(
      assignment.team,
      {outgoing_, longest, assignment.operations.size(), assignment.batch.in_arena}, incoming_);
}

void Movements::add_to_alltoall(const Assignment& assignment, Operation& operation,
                                std::span<const std::int64_t> rows) {
  const Team& team = assignment.team;
  const std::size_t members = assignment.members.size();
  const std::size_t row_bytes = operation.signature.tensors.front().bytes();
  const std::vector<std::int64_t> sent =
      std::exchange(operation.rows, std::vector<std::int64_t>(members));
  std::vector<std::int64_t> starts(members);
  std::exclusive_scan(sent.begin(), sent.end(), starts.begin(), std::int64_t{0});
  const std::size_t own = assignment.position_of(team.rank());
  for (int rank = 0; rank < team.size(); ++rank) {
    const std::size_t position = assignment.position_of(rank);
    outgoing_[rank].add(operation.inputs.front().data + starts[position] * row_bytes, nullptr,
                        sent[position] * row_bytes);
    operation.rows[position] = rows[rank * members + own];
  }

  const std::int64_t total = std::reduce(operation.rows.begin(), operation.rows.end());
  std::byte* output = prepare_output(operation, 0, total, 0);
  for (int rank = 0; rank < team.size(); ++rank) {
    const std::size_t bytes = rows[rank * members + own] * row_bytes;
    incoming_[rank].add(nullptr, output, bytes);
    output = past(output, bytes);
  }
}

}  // namespace roundel::detail
