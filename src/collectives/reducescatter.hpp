#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "collectives/peer_staging.hpp"
#include "kernels/reducer.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// Reduces each rank's share of a batch for that rank alone. The result has the same bits as
/// Allreduce's.
///
/// On every host one rank, the share's *delegate*, reduces the share for that host. The rank that
/// receives the share is the delegate on its own host, and adds in the other delegates' results.
class Reducescatter {
 public:
  Reducescatter(Network& network, PeerStaging& peer_staging)
      : network_(network), peer_staging_(peer_staging) {}

  /// The payloads of `shares` are the ranks' shares. Only this rank's own needs outputs.
  Task run(ActiveGroup& group, Reduction reduction, PeerStaging::Plan shares);

 private:
  void stage(std::size_t round) const;
  void reduce_within_host(int owner, std::size_t round);
  void exchange(std::size_t round);
  void reduce_across_hosts(std::size_t round);
  [[nodiscard]] int delegate_of(int owner, int host) const;
  /// Where the final result of a span goes. A compressed result must still be decoded from there to
  /// the output.
  [[nodiscard]] std::byte* result_of(const FusedView::Span& span, std::size_t round) const;
  void deliver(std::size_t round) const;

  Network& network_;
  PeerStaging& peer_staging_;
  ActiveGroup* group_ = nullptr;
  std::span<const FusedView> shares_;
  std::optional<Reducer> within_;
  std::optional<Reducer> across_;
  std::vector<const std::byte*> sources_;
  std::array<Transfers, 2> transfers_;
};

}  // namespace roundel::detail
