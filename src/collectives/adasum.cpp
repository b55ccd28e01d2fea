#include "collectives/adasum.hpp"

#include <algorithm>

namespace roundel::detail {
namespace {

constexpr std::size_t kWindowElements = 256 * kKiB;

std::size_t position_of(int rank, std::span<const int> members) {
  return std::lower_bound(members.begin(), members.end(), rank) - members.begin();
}

}  // namespace

Task Adasum::run(Team& team, std::span<const int> members, Request request) {
  co_await find_products(team, members, request);
  const double weight = gram_.adasum_weights()[position_of(team.job_rank(team.rank()), members)];

  const Codec plain(request.dtype, Compression::None);
  const Reducer weigh({plain.wire(), ReduceOp::Sum, weight * request.scale}, team.layout(),
                      Stage::Whole);
  const Range all{0, request.bytes / plain.wire_size()};
  for (std::size_t index = 0; index * kWindowElements < all.end; ++index) {
    const Range window = all.chunk(index, kWindowElements);
    const std::byte* const from = request.input + window.begin * plain.wire_size();
    std::byte* const to = request.output + window.begin * plain.wire_size();
    weigh({&from, 1}, {&to, 1}, window.size());
    if (window.end < all.end) co_await Breather{};
  }

  const Codec codec(request.dtype, request.compression);
  pieces_.reset(codec);
  pieces_.add(request.output, request.output, request.bytes);
  co_await allreduce_.run(team, {codec.wire()}, pieces_, request.in_arena);
}

// Each rank gets one part of every window from all ranks, and the ranks add their products up.
Task Adasum::find_products(Team& team, std::span<const int> members, Request request) {
  const Codec plain(request.dtype, Compression::None);
  const std::size_t element = plain.wire_size();
  const Range all{0, request.bytes / element};
  gram_.reset(members.size());
  outgoing_.resize(team.size());
  incoming_.resize(team.size());
  vectors_.assign(members.size(), nullptr);
  for (std::size_t index = 0; index * kWindowElements < all.end; ++index) {
    const Range window = all.chunk(index, kWindowElements);
    const std::size_t longest = window.part(0, team.size()).size() * element;
    const std::size_t own = window.part(team.rank(), team.size()).size();
    window_.resize(std::max(window_.size(), longest * team.size()));
    for (int rank = 0; rank < team.size(); ++rank) {
      const Range part = window.part(rank, team.size());
      outgoing_[rank].reset();
      outgoing_[rank].add(request.input + part.begin * element, nullptr, part.size() * element);
      incoming_[rank].reset();
      incoming_[rank].add(nullptr, &window_[rank * longest], own * element);
      vectors_[position_of(team.job_rank(rank), members)] = &window_[rank * longest];
    }
    co_await alltoall_.run(team, {outgoing_, longest, 1, request.in_arena}, incoming_);
    gram_.add(plain.wire(), vectors_, own);
    if (window.end < all.end) co_await Breather{};
  }

  const std::span<double> products = gram_.products();
  pieces_.reset({DType::Float64, Compression::None});
  pieces_.add(products.data(), products.data(), products.size_bytes());
  co_await allreduce_.run(team, {DType::Float64}, pieces_, false);
}

}  // namespace roundel::detail
