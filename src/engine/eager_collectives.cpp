#include "engine/eager_collectives.hpp"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "engine/make_operation.hpp"
#include "engine/outputs.hpp"
#include "kernels/codec.hpp"
#include "kernels/copy.hpp"
#include "kernels/reducer.hpp"

// A payload holds the operation's row counts, if it has any, and then its input.
namespace roundel::detail {
namespace {

/// In a reduction every rank reads all inputs. Beyond this many bytes, sharing the work is faster.
constexpr std::size_t kMostEagerReduced = 64 * kKiB;
/// The limit is lower across hosts, since network messages are copied several times.
constexpr std::size_t kMostEagerSent = 16 * kKiB;
constexpr std::size_t kCacheLine = 64;

bool reduces(const Action& action) {
  return action.collective == Collective::Allreduce ||
         action.collective == Collective::Reducescatter;
}

bool copies(const Action& action) {
  return action.collective == Collective::Broadcast || action.collective == Collective::Allgather ||
         action.collective == Collective::Alltoall;
}

std::size_t count_bytes(const Operation& operation) {
  return operation.rows.size() * sizeof(std::int64_t);
}

/// Where an input of this size lies in the payload: in the first cache line, or at a line's start.
std::size_t input_offset(const Operation& operation, std::size_t bytes) {
  const std::size_t used = EagerSlot::kHeaderBytes + count_bytes(operation);
  return (used + bytes <= kCacheLine ? used : round_up(used, kCacheLine)) - EagerSlot::kHeaderBytes;
}

/// The byte range of the input that holds the rows counted by `counts[index]`.
Range share_in(const std::int64_t* counts, std::size_t index, std::size_t row_bytes) {
  const std::size_t begin = std::accumulate(counts, counts + index, std::int64_t{0}) * row_bytes;
  return {begin, begin + counts[index] * row_bytes};
}

std::uint64_t hash_of(const Operation& operation) {
  const Action& action = operation.action();
  const auto byte = [](auto value, int place) {
    return static_cast<std::uint64_t>(value) << place;
  };
  std::array words{byte(action.collective, 0) | byte(action.op, 8) | byte(action.root, 32),
                   std::bit_cast<std::uint64_t>(action.prescale),
                   std::bit_cast<std::uint64_t>(action.postscale)};
  std::uint64_t hash = XXH3_64bits(operation.key.data(), operation.key.size());
  for (const TensorType& type : operation.signature.tensors) {
    words[0] |= byte(type.dtype, 16) | byte(1, 24);
    hash = XXH3_64bits_withSeed(type.shape.data(), type.shape.size() * sizeof(std::int64_t), hash);
  }
  return XXH3_64bits_withSeed(words.data(), sizeof words, hash);
}

Reduction reduction_for(const Operation& operation, const Codec& codec, int ranks) {
  const Action& action = operation.action();
  return {codec.wire(), action.op, action.prescale, action.postscale, ranks};
}

Codec codec_for(const Operation& operation) {
  return {operation.signature.tensors.front().dtype, Compression::None};
}

}  // namespace

EagerCollectives::EagerCollectives(const Host& host, EagerSlots& slots)
    : host_(host), slots_(slots), size_(host.layout().size()) {}

bool EagerCollectives::suits(const Operation& operation) const {
  const Action& action = operation.action();
  if (operation.members || operation.dependency) return false;
  if (action.collective == Collective::Barrier) return true;
  if (operation.inputs.size() != 1 || !(reduces(action) || copies(action))) return false;
  if (action.op == ReduceOp::Adasum || action.compression != Compression::None) return false;
  const std::size_t bytes = operation.inputs.front().bytes;
  if (input_offset(operation, bytes) + bytes > EagerSlot::kCapacity) return false;
  if (!host_.spans_hosts()) return !reduces(action) || bytes * size_ <= kMostEagerReduced;
  if (bytes > kMostEagerSent) return false;
  // Across hosts, the negotiated path rounds a scaled input before the sum, so bits would differ.
  return !reduces(action) || Reducer(reduction_for(operation, codec_for(operation), size_),
                                     host_.layout(), Stage::WithinHost)
                                 .keeps_values();
}

bool EagerCollectives::offer(const Operation& operation) {
  if (!suits(operation) || !slots_.is_open()) return false;
  const std::uint64_t hash = hash_of(operation);
  const Action& action = operation.action();
  const bool receives = action.collective == Collective::Broadcast && action.root != host_.rank();
  const std::size_t bytes = operation.inputs.empty() || receives ? 0 : operation.inputs[0].bytes;
  const std::size_t offset = input_offset(operation, bytes);
  const Range own = own_share(operation);
  for (const Range part : {Range{own.end, bytes}, Range{0, own.begin}}) {
    if (part.size() == 0) continue;
    copy_for_other_cores(slots_.payload() + offset + part.begin,
                         operation.inputs[0].data + part.begin, part.size());
  }
  // Write the row counts last, since the other ranks keep polling this cache line.
  std::ranges::copy(operation.rows, reinterpret_cast<std::int64_t*>(slots_.payload()));
  slots_.offer(hash, operation.submitted + host_.clock_offset(), offset + bytes);
  return true;
}

/// The bytes of an alltoall's input that stay on this rank.
Range EagerCollectives::own_share(const Operation& operation) const {
  if (operation.action().collective != Collective::Alltoall) return {};
  return share_in(operation.rows.data(), host_.rank(), operation.signature.tensors[0].bytes());
}

Arrival EagerCollectives::complete(Operation& operation) {
  Arrival last{slots_.slot(0).time, 0};
  for (int rank = 1; rank < size_; ++rank) last = std::max(last, {slots_.slot(rank).time, rank});
  if (operation.inputs.empty()) return last;

  const Action& action = operation.action();
  const std::size_t bytes = operation.inputs.front().bytes;
  if (!operation.rows.empty()) {
    gather(operation);
  } else if (bytes == 0) {
    return last;
  } else if (action.collective == Collective::Allreduce) {
    reduce(operation, 0, bytes);
  } else if (action.collective == Collective::Reducescatter) {
    const std::int64_t rows = operation.signature.tensors.front().shape.front();
    const Range share = share_of_rows(rows, host_.rank(), size_);
    reduce(operation, share.begin * (bytes / rows), share.size() * (bytes / rows));
  } else {
    auto* const output = static_cast<std::byte*>(operation.outputs.front().data);
    if (action.root != host_.rank() || output != operation.inputs.front().data)
      cached_copy(output, input_of(action.root, operation, bytes), bytes);
  }
  return last;
}

const std::byte* EagerCollectives::input_of(int rank, const Operation& operation,
                                            std::size_t bytes) const {
  if (rank == host_.rank()) return operation.inputs.front().data;
  return slots_.slot(rank).payload.data() + input_offset(operation, bytes);
}

void EagerCollectives::reduce(const Operation& operation, std::size_t offset, std::size_t bytes) {
  sources_.resize(size_);
  for (int rank = 0; rank < size_; ++rank)
    sources_[rank] = input_of(rank, operation, operation.inputs.front().bytes) + offset;
  const Codec codec = codec_for(operation);
  auto* const output = static_cast<std::byte*>(operation.outputs.front().data);
  const Reducer reducer(reduction_for(operation, codec, size_), host_.layout(), Stage::Whole);
  reducer(sources_, {&output, 1}, bytes / codec.wire_size());
}

// An allgather has one count, and an alltoall one for each rank.
void EagerCollectives::gather(Operation& operation) {
  const bool is_alltoall = operation.action().collective == Collective::Alltoall;
  const int own = is_alltoall ? host_.rank() : 0;
  const std::size_t row_bytes = operation.signature.tensors.front().bytes();
  const auto counts_of = [&](int rank) {
    return reinterpret_cast<const std::int64_t*>(slots_.slot(rank).payload.data());
  };
  std::int64_t rows = 0;
  std::int64_t before_own = 0;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == host_.rank()) before_own = rows;
    rows += counts_of(rank)[own];
    if (is_alltoall) operation.rows[rank] = counts_of(rank)[own];
  }
  std::byte* output = prepare_output(operation, 0, rows, before_own * row_bytes);
  for (int rank = 0; rank < size_ && output != nullptr; ++rank) {
    const std::int64_t* const counts = counts_of(rank);
    const Range part = share_in(counts, own, row_bytes);
    const std::size_t whole = share_in(counts, operation.rows.size() - 1, row_bytes).end;
    const std::byte* const input = input_of(rank, operation, whole) + part.begin;
    if (input != output) cached_copy(output, input, part.size());
    output += part.size();
  }
}

}  // namespace roundel::detail
