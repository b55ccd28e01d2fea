#include "engine/reduce_collectives.hpp"

#include <bit>

#include "engine/make_operation.hpp"

namespace roundel::detail {
namespace {

/// Returns a mask with one bit for each dtype in the batch.
std::uint32_t dtypes_in(const BatchContext& context) {
  std::uint32_t dtypes = 0;
  context.for_each_tensor([&](const Operation::Input&, std::byte*, const TensorType& type) {
    dtypes |= 1U << static_cast<int>(type.dtype);
  });
  return dtypes;
}

DType lowest_of(std::uint32_t dtypes) { return static_cast<DType>(std::countr_zero(dtypes)); }

Reduction reduction_of(const BatchContext& context, const Codec& codec) {
  const Action& action = context.action();
  return {codec.wire(), action.op, action.prescale, action.postscale,
          static_cast<int>(context.members.size())};
}

}  // namespace

Task ReduceCollectives::allreduce(BatchContext context) {
  for (std::uint32_t dtypes = dtypes_in(context); dtypes != 0; dtypes &= dtypes - 1) {
    const DType dtype = lowest_of(dtypes);
    const Codec codec(dtype, context.action().compression);
    fused_.reset(codec);
    context.for_each_tensor(
        [&](const Operation::Input& input, std::byte* output, const TensorType& type) {
          if (type.dtype == dtype) fused_.add(input.data, output, input.bytes);
        });
    if (context.device != nullptr) {
      co_await context.device->allreduce(reduction_of(context, codec), fused_,
                                         context.batch.in_arena);
      continue;
    }
    const bool in_arena =
        context.batch.in_arena && fused_.tensors().size() <= Segment::kMaxLocations;
    co_await allreduce_.run(context.group, reduction_of(context, codec), fused_, in_arena);
  }
}

Task ReduceCollectives::reducescatter(BatchContext context) {
  ActiveGroup& group = context.group;
  shares_.resize(group.size());
  for (std::uint32_t dtypes = dtypes_in(context); dtypes != 0; dtypes &= dtypes - 1) {
    const DType dtype = lowest_of(dtypes);
    const Codec codec(dtype, context.action().compression);
    for (int owner = 0; owner < group.size(); ++owner) {
      shares_[owner].reset(codec);
      const std::size_t position = context.position_of(owner);
      context.for_each_tensor(
          [&](const Operation::Input& input, std::byte* output, const TensorType& type) {
            if (type.dtype != dtype || input.bytes == 0) return;
            const Range rows = share_of_rows(type.shape[0], position, context.members.size());
            const std::size_t row = input.bytes / type.shape[0];
            shares_[owner].add(input.data + rows.begin * row, output, rows.size() * row);
          });
    }
    if (context.device != nullptr) {
      co_await context.device->reducescatter(reduction_of(context, codec), shares_);
      continue;
    }
    // No share is longer than the first.
    const FusedView& first = shares_.front();
    co_await reducescatter_.run(
        group, reduction_of(context, codec),
        {shares_, first.all().size(), first.tensors().size(), context.batch.in_arena});
  }
}

// Adasum computes separate weights for each tensor, so tensors are not fused.
Task ReduceCollectives::adasum(BatchContext context) {
  const Action& action = context.action();
  std::vector<Adasum::Operand> operands;
  context.for_each_tensor(
      [&](const Operation::Input& input, std::byte* output, const TensorType& type) {
        operands.push_back({input.data, output, input.bytes, type.dtype, action.compression,
                            action.prescale * action.postscale, context.batch.in_arena});
      });
  std::vector<int> positions(context.device == nullptr ? 0 : context.group.size());
  for (int rank = 0; int& position : positions) position = context.position_of(rank++);
  for (const Adasum::Operand& operand : operands) {
    if (context.device == nullptr) {
      co_await adasum_.run(context.group, context.members, operand);
      continue;
    }
    const Codec codec(operand.dtype, operand.compression);
    fused_.reset(codec);
    fused_.add(operand.input, operand.output, operand.bytes);
    co_await context.device->adasum(reduction_of(context, codec), fused_, positions);
  }
}

}  // namespace roundel::detail
