// There are two ways to reduce. NCCL's own reduction is the faster. The *ordered* way moves as many
// bytes: each rank receives one share from all ranks, and a kernel reduces those in rank order. It
// is used where NCCL's result would differ from the host's, or where the bits must not depend on an
// element's position.

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "nccl/collectives/collectives.hpp"
#include "nccl/collectives/packer.hpp"
#include "nccl/runtime/cuda.hpp"

namespace roundel::nccl {
namespace {

/// Up to this many tensors, such as gradient buckets, are reduced without packing. NCCL runs a
/// group of calls as one kernel.
constexpr std::size_t kFewTensors = 8;

struct NcclReduction {
  ncclDataType_t type;
  ncclRedOp_t op;
};

std::optional<ncclDataType_t> nccl_type_of(DType dtype) {
  switch (dtype) {
    case DType::Int8: return ncclInt8;
    case DType::Int32: return ncclInt32;
    case DType::Int64: return ncclInt64;
    case DType::UInt8: return ncclUint8;
    case DType::UInt32: return ncclUint32;
    case DType::UInt64: return ncclUint64;
    case DType::Float16: return ncclFloat16;
    case DType::BFloat16: return ncclBfloat16;
    case DType::Float32: return ncclFloat32;
    case DType::Float64: return ncclFloat64;
    default: return std::nullopt;
  }
}

std::optional<NcclReduction> nccl_reduction_for(const ActiveGroup& group,
                                                const Reduction& reduction) {
  const ReduceOp op = reduction.op;
  if (reduction.wire == DType::Bool) {
    return NcclReduction{ncclUint8, op == ReduceOp::Sum || op == ReduceOp::Max ? ncclMax : ncclMin};
  }
  const auto type = nccl_type_of(reduction.wire);
  const bool orders = op == ReduceOp::Min || op == ReduceOp::Max;
  const bool scales =
      op == ReduceOp::Average || reduction.prescale != 1 || reduction.postscale != 1;
  // NCCL's Min and Max drop a NaN, and its integers are too narrow for a mean.
  const bool differs = reduction.wire >= DType::Float16 ? orders || group.reproducible : scales;
  if (!type || differs) return std::nullopt;
  if (orders) return NcclReduction{*type, op == ReduceOp::Min ? ncclMin : ncclMax};
  return NcclReduction{*type, op == ReduceOp::Product ? ncclProd : ncclSum};
}

int divisor_of(const Reduction& reduction) {
  return reduction.op == ReduceOp::Average ? reduction.members : 1;
}

/// The conversions before and after NCCL's call.
struct Conversions {
  Packer pack;
  Packer unpack;
  std::size_t wire_size;
  bool casts;
};

// ncclAvg would round 1/N to the element's type, which biases bfloat16.
Conversions native_conversions(const ActiveGroup& group, const Reduction& r) {
  // A float16 sum can overflow although the scaled result fits.
  const bool shrinks =
      r.op == ReduceOp::Average || (r.op == ReduceOp::Sum && std::abs(r.postscale) < 1);
  const double headroom =
      r.wire == DType::Float16 && shrinks ? std::bit_ceil(static_cast<unsigned>(group.size())) : 1;
  return {Packer({r.dtype, r.wire, 1, r.prescale / headroom, r.weight}),
          Packer({r.wire, r.dtype, divisor_of(r), r.postscale * headroom}), size_of(r.wire),
          r.dtype != r.wire};
}

Conversions ordered_conversions(const Reduction& r) {
  return {Packer({r.dtype, r.wire, 1, 1, r.weight}), Packer({r.wire, r.dtype}), size_of(r.wire),
          r.dtype != r.wire};
}

/// The buffer's first half has a region of `stride` elements for each rank, which holds
/// `length_for(rank)` elements. This receives all ranks' regions for this rank into the second
/// half, reduces them, and returns this rank's region with the result.
std::byte* fold_own_region(const ActiveGroup& group, const Reduction& reduction, std::size_t stride,
                           auto&& length_for) {
  const std::size_t size = size_of(reduction.wire);
  std::byte* const outbox = group.buffer.data();
  std::byte* const inbox = outbox + group.buffer.size() / 2;
  const std::size_t length = length_for(group.rank());
  std::vector<SendRecv> transfers(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    transfers[rank] = {{outbox + rank * stride * size, length_for(rank) * size},
                       {inbox + rank * stride * size, length * size}};
  }
  send_recv(group, transfers);
  std::byte* const result = outbox + group.rank() * stride * size;
  const Fold fold{inbox,
                  result,
                  length,
                  stride,
                  group.size(),
                  reduction.wire,
                  reduction.op,
                  divisor_of(reduction),
                  reduction.prescale,
                  reduction.postscale};
  if (length > 0)
    check(launch(fold, detail::divide_up(length, kThreads), group.stream), "launching a fold");
  return result;
}

void allreduce_in_order(const ActiveGroup& group, const Reduction& reduction,
                        const FusedView& fused) {
  auto [pack, unpack, size, casts] = ordered_conversions(reduction);
  const std::size_t most =
      region_length(group.buffer.size() / 2, group.size(), size) * group.size();
  std::byte* const buffer = group.buffer.data();
  for (std::size_t index = 0; index * most < fused.all().end; ++index) {
    const Range window = fused.all().chunk(index, most);
    const std::size_t stride = window.part(0, group.size()).size();
    pack.gather(fused, window, buffer);
    pack.launch_in(group.stream);
    const std::byte* own = fold_own_region(
        group, reduction, stride, [&](int rank) { return window.part(rank, group.size()).size(); });
    const std::size_t bytes = stride * size;
    group.communicator.run_grouped("an allreduce", [&](const Library& nccl, ncclComm_t comm) {
      return nccl.allgather(own, buffer, bytes, ncclUint8, comm, group.stream);
    });
    unpack.scatter(buffer, fused, window);
    unpack.launch_in(group.stream);
  }
}

void allreduce_in_place(const ActiveGroup& group, NcclReduction native, Conversions& conversions,
                        const FusedView& fused) {
  const bool scales_first = !conversions.pack.only_copies();
  fused.for_each(fused.all(), [&](const std::byte* input, std::byte* output, auto, auto count) {
    if (scales_first) conversions.pack.move(input, output, count);
    conversions.unpack.move(output, output, count);
  });
  conversions.pack.launch_in(group.stream);
  group.communicator.run_grouped("an allreduce", [&](const Library& nccl, ncclComm_t comm) {
    ncclResult_t result = ncclSuccess;
    fused.for_each(fused.all(), [&](const std::byte* input, std::byte* output, auto, auto count) {
      result = nccl.allreduce(scales_first ? output : input, output, count, native.type, native.op,
                              comm, group.stream);
    });
    return result;
  });
  conversions.unpack.launch_in(group.stream);
}

}  // namespace

void allreduce(const ActiveGroup& group, const Reduction& reduction, const FusedView& fused) {
  const std::optional<NcclReduction> native = nccl_reduction_for(group, reduction);
  if (!native) return allreduce_in_order(group, reduction, fused);
  Conversions conversions = native_conversions(group, reduction);
  if (!conversions.casts && (group.registered || fused.tensor_count() <= kFewTensors))
    return allreduce_in_place(group, *native, conversions, fused);
  const std::size_t most = region_length(group.buffer.size(), 1, conversions.wire_size);
  for (const Range window : fused.windows(most, conversions.casts ? most : fused.all().size())) {
    const std::byte* source = conversions.casts ? nullptr : fused.contiguous_input(window);
    std::byte* target = source == nullptr ? nullptr : fused.contiguous_output(window);
    if (target == nullptr) target = group.buffer.data();
    if (source == nullptr || !conversions.pack.only_copies()) {
      conversions.pack.gather(fused, window, target);
      conversions.pack.launch_in(group.stream);
      source = target;
    }
    group.communicator.run_grouped("an allreduce", [&](const Library& nccl, ncclComm_t comm) {
      return nccl.allreduce(source, target, window.size(), native->type, native->op, comm,
                            group.stream);
    });
    conversions.unpack.scatter(target, fused, window);
    conversions.unpack.launch_in(group.stream);
  }
}

void reducescatter(const ActiveGroup& group, const Reduction& reduction,
                   std::span<const FusedView> shares) {
  const std::optional<NcclReduction> native = nccl_reduction_for(group, reduction);
  Conversions conversions =
      native ? native_conversions(group, reduction) : ordered_conversions(reduction);
  const std::size_t most =
      region_length(group.buffer.size() / (native ? 1 : 2), group.size(), conversions.wire_size);
  const FusedView& own = shares[group.rank()];
  std::byte* const buffer = group.buffer.data();
  // No share is longer than the first. The others are padded with whatever the buffer holds.
  for (std::size_t round = 0; round * most < shares.front().all().end; ++round) {
    const auto range_of = [&](int rank) { return shares[rank].all().chunk(round, most); };
    const std::size_t stride = range_of(0).size();
    const bool may_stay = native && conversions.pack.only_copies();
    const std::byte* source = may_stay ? joint_input(shares, range_of(0)) : nullptr;
    std::byte* target = source == nullptr ? nullptr : own.contiguous_output(range_of(0));
    if (target == nullptr) target = buffer + group.rank() * stride * conversions.wire_size;
    if (source == nullptr) {
      for (int rank = 0; rank < group.size(); ++rank)
        conversions.pack.gather(shares[rank], range_of(rank),
                                buffer + rank * stride * conversions.wire_size);
      conversions.pack.launch_in(group.stream);
      source = buffer;
    }
    if (native) {
      group.communicator.run_grouped("a reducescatter", [&](const Library& nccl, ncclComm_t comm) {
        return nccl.reducescatter(source, target, stride, native->type, native->op, comm,
                                  group.stream);
      });
    } else {
      target = fold_own_region(group, reduction, stride,
                               [&](int rank) { return range_of(rank).size(); });
    }
    conversions.unpack.scatter(target, own, range_of(group.rank()));
    conversions.unpack.launch_in(group.stream);
  }
}

}  // namespace roundel::nccl
