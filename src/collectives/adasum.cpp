#include "collectives/adasum.hpp"

#include <algorithm>

namespace roundel::detail {
namespace {

constexpr std::size_t kWindowElements = 256 * kKiB;

std::size_t position_of(int rank, std::span<const int> members) {
  return std::lower_bound(members.begin(), members.end(), rank) - members.begin();
}

}  // namespace

Task Adasum::run(ActiveGroup& group, std::span<const int> members, Operand operand) {
  co_await find_products(group, members, operand);
  const double weight = gram_.adasum_weights()[position_of(group.job_rank(group.rank()), members)];

  const Codec plain(operand.dtype, Compression::None);
  const Reducer weigh({plain.wire(), ReduceOp::Sum, weight * operand.scale}, group.layout(),
                      Stage::Whole);
  const Range all{0, operand.bytes / plain.wire_size()};
  for (std::size_t index = 0; index * kWindowElements < all.end; ++index) {
    const Range window = all.chunk(index, kWindowElements);
    const std::byte* const from = operand.input + window.begin * plain.wire_size();
    std::byte* const to = operand.output + window.begin * plain.wire_size();
    weigh({&from, 1}, {&to, 1}, window.size());
    if (window.end < all.end) co_await Yield{};
  }

  const Codec codec(operand.dtype, operand.compression);
  fused_.reset(codec);
  fused_.add(operand.output, operand.output, operand.bytes);
  co_await allreduce_.run(group, {codec.wire()}, fused_, operand.in_arena);
}

// Each rank receives one part of every window from all ranks and computes its dot products. An
// allreduce then sums the products.
Task Adasum::find_products(ActiveGroup& group, std::span<const int> members, Operand operand) {
  const Codec plain(operand.dtype, Compression::None);
  const std::size_t element = plain.wire_size();
  const Range all{0, operand.bytes / element};
  gram_.reset(members.size());
  outgoing_.resize(group.size());
  incoming_.resize(group.size());
  vectors_.assign(members.size(), nullptr);
  for (std::size_t index = 0; index * kWindowElements < all.end; ++index) {
    const Range window = all.chunk(index, kWindowElements);
    const std::size_t longest = window.part(0, group.size()).size() * element;
    const std::size_t own = window.part(group.rank(), group.size()).size();
    window_.resize(std::max(window_.size(), longest * group.size()));
    for (int rank = 0; rank < group.size(); ++rank) {
      const Range part = window.part(rank, group.size());
      outgoing_[rank].reset();
      outgoing_[rank].add(operand.input + part.begin * element, nullptr, part.size() * element);
      incoming_[rank].reset();
      incoming_[rank].add(nullptr, &window_[rank * longest], own * element);
      vectors_[position_of(group.job_rank(rank), members)] = &window_[rank * longest];
    }
    co_await alltoall_.run(group, {outgoing_, longest, 1, operand.in_arena}, incoming_);
    gram_.add(plain.wire(), vectors_, own);
    if (window.end < all.end) co_await Yield{};
  }

  const std::span<double> products = gram_.products();
  fused_.reset({DType::Float64, Compression::None});
  fused_.add(products.data(), products.data(), products.size_bytes());
  co_await allreduce_.run(group, {DType::Float64}, fused_, false);
}

}  // namespace roundel::detail
