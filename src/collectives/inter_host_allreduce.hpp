#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/active_group.hpp"
#include "collectives/fused_view.hpp"
#include "kernels/reducer.hpp"
#include "transport/network.hpp"
#include "transport/task.hpp"

namespace roundel::detail {

/// The middle step of an allreduce across hosts, between the ranks that have the same local rank.
///
/// Each host sums one share of the partial results, in host order, and sends it to the others. That
/// moves as few bytes as a ring does, but no element's bits depend on its position.
class InterHostAllreduce {
 public:
  /// How many chunks may be in progress at once.
  static constexpr std::size_t kDepth = 4;

  /// `capacity` is the largest partial result, in bytes.
  InterHostAllreduce(Network& network, const Host& host, std::size_t capacity);

  void prepare(const ActiveGroup& group, const Reduction& reduction);

  // A chunk passes through these in order, and all hosts interleave the chunks in the same way.
  /// Room for this host's partial result.
  [[nodiscard]] std::byte* partial(std::size_t chunk) const;
  /// `own` is this host's partial result. It is read until finish(), and never written.
  void scatter(std::size_t chunk, const std::byte* own, std::size_t elements);
  Task sum(std::size_t chunk, std::byte* result);
  /// After this, `result` is complete, unless is_direct(chunk).
  Task finish(std::size_t chunk);
  /// A *direct* chunk is sent whole to every host, which then reduces it itself with fold().
  [[nodiscard]] bool is_direct(std::size_t chunk) const { return states_[chunk % kDepth].direct; }
  /// `elements` count from the start of this host's share.
  void fold(std::size_t chunk, Range elements, std::span<std::byte* const> targets);

  [[nodiscard]] std::shared_ptr<void> buffer_owner() const { return buffers_; }

 private:
  struct ChunkState {
    std::size_t elements = 0;
    const std::byte* own = nullptr;
    bool direct = false;
    Transfers incoming;
    Transfers outgoing;
  };

  [[nodiscard]] Range share_of(const ChunkState& state, int host) const;
  [[nodiscard]] std::byte* inbox(std::size_t chunk, int host) const;
  void for_other_hosts(auto&& visit) const;

  Network& network_;
  std::size_t capacity_;
  std::size_t inbox_capacity_;
  std::shared_ptr<SharedMemory> buffers_;
  std::array<ChunkState, kDepth> states_;

  // The state of the running batch.
  const ActiveGroup* group_ = nullptr;
  int hosts_ = 0;
  int own_host_ = 0;
  std::optional<Reducer> reducer_;
  std::size_t element_size_ = 1;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel::detail
