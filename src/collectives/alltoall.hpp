#pragma once

#include <array>
#include <span>

#include "collectives/peer_staging.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// Gives each rank the bytes that every rank has for it.
class Alltoall {
 public:
  Alltoall(Network& network, PeerStaging& peer_staging)
      : network_(network), peer_staging_(peer_staging) {}

  /// `incoming` holds the outputs, indexed by source rank. Each has the size that its source sends.
  Task run(ActiveGroup& group, PeerStaging::Plan outgoing, std::span<const FusedView> incoming);

 private:
  void send(std::size_t round);
  void collect(std::size_t round, bool from_own_host) const;

  Network& network_;
  PeerStaging& peer_staging_;
  ActiveGroup* group_ = nullptr;
  std::span<const FusedView> outgoing_;
  std::span<const FusedView> incoming_;
  std::array<Transfers, 2> transfers_;
};

}  // namespace roundel::detail
