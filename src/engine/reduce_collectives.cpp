#include "engine/reduce_collectives.hpp"

#include <bit>

#include "engine/request.hpp"

namespace roundel::detail {
namespace {

/// One bit for each.
std::uint32_t dtypes_in(const Assignment& assignment) {
  std::uint32_t dtypes = 0;
  assignment.for_each_tensor([&](const Operation::Input&, std::byte*, const TensorType& type) {
    dtypes |= 1U << static_cast<int>(type.dtype);
  });
  return dtypes;
}

DType lowest_of(std::uint32_t dtypes) { return static_cast<DType>(std::countr_zero(dtypes)); }

Reduction reduction_of(const Assignment& assignment, const Codec& codec) {
  const Action& action = assignment.action();
  return {codec.wire(), action.op, action.prescale, action.postscale,
          static_cast<int>(assignment.members.size())};
}

}  // namespace

Task Reductions::allreduce(Assignment assignment) {
  for (std::uint32_t dtypes = dtypes_in(assignment); dtypes != 0; dtypes &= dtypes - 1) {
    const DType dtype = lowest_of(dtypes);
    const Codec codec(dtype, assignment.action().compression);
    pieces_.reset(codec);
    assignment.for_each_tensor(
        [&](const Operation::Input& input, std::byte* output, const TensorType& type) {
          if (type.dtype == dtype) pieces_.add(input.data, output, input.bytes);
        });
    if (assignment.device != nullptr) {
      co_await assignment.device->allreduce(reduction_of(assignment, codec), pieces_);
      continue;
    }
    const bool in_arena =
        assignment.batch.in_arena && pieces_.tensors().size() <= Segment::kMaxPlacements;
    co_await allreduce_.run(assignment.team, reduction_of(assignment, codec), pieces_, in_arena);
  }
}

Task Reductions::reducescatter(Assignment assignment) {
  Team& team = assignment.team;
  shares_.resize(team.size());
  for (std::uint32_t dtypes = dtypes_in(assignment); dtypes != 0; dtypes &= dtypes - 1) {
    const DType dtype = lowest_of(dtypes);
    const Codec codec(dtype, assignment.action().compression);
    for (int owner = 0; owner < team.size(); ++owner) {
      shares_[owner].reset(codec);
      const std::size_t position = assignment.position_of(owner);
      assignment.for_each_tensor(
          [&](const Operation::Input& input, std::byte* output, const TensorType& type) {
            if (type.dtype != dtype || input.bytes == 0) return;
            const Range rows = share_of_rows(type.shape[0], position, assignment.members.size());
            const std::size_t row = input.bytes / type.shape[0];
            shares_[owner].add(input.data + rows.begin * row, output, rows.size() * row);
          });
    }
    if (assignment.device != nullptr) {
      co_await assignment.device->reducescatter(reduction_of(assignment, codec), shares_);
      continue;
    }
    // No share is longer than the first.
    const Pieces& first = shares_.front();
    co_await reducescatter_.run(
        team, reduction_of(assignment, codec),
        {shares_, first.all().size(), first.tensors().size(), assignment.batch.in_arena});
  }
}

// Each tensor has weights of its own, so none are fused.
Task Reductions::adasum(Assignment assignment) {
  const Action& action = assignment.action();
  std::vector<Adasum::Request> requests;
  assignment.for_each_tensor(
      [&](const Operation::Input& input, std::byte* output, const TensorType& type) {
        requests.push_back({input.data, output, input.bytes, type.dtype, action.compression,
                            action.prescale * action.postscale, assignment.batch.in_arena});
      });
  std::vector<int> positions(assignment.device == nullptr ? 0 : assignment.team.size());
  for (int rank = 0; int& position : positions) position = assignment.position_of(rank++);
  for (const Adasum::Request& request : requests) {
    if (assignment.device == nullptr) {
      co_await adasum_.run(assignment.team, assignment.members, request);
      continue;
    }
    const Codec codec(request.dtype, request.compression);
    pieces_.reset(codec);
    pieces_.add(request.input, request.output, request.bytes);
    co_await assignment.device->allreduce(reduction_of(assignment, codec), pieces_, positions);
  }
}

}  // namespace roundel::detail
