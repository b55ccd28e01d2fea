#pragma once

#include <array>
#include <span>

#include "collectives/peer_staging.hpp"
#include "transport/network.hpp"

namespace roundel::detail {

/// Gives each rank the bytes that every rank has for it.
class Alltoall {
 public:
  Alltoall(Network& network, Cells& cells) : network_(network), cells_(cells) {}

  /// `incoming` has the outputs by source, with the sizes of those ranks' parcels.
  Task run(Team& team, Cells::Plan outgoing, std::span<const Pieces> incoming);

 private:
  void send(std::size_t round);
  void collect(std::size_t round, bool from_own_host) const;

  Network& network_;
  Cells& cells_;
  Team* team_ = nullptr;
  std::span<const Pieces> outgoing_;
  std::span<const Pieces> incoming_;
  std::array<Transfers, 2> transfers_;
};

}  // namespace roundel::detail
