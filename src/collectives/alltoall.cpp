#include "collectives/alltoall.hpp"

namespace roundel::detail {

// Step s sends round s and collects round s - 1.
Task Alltoall::run(Team& team, Cells::Plan outgoing, std::span<const Pieces> incoming) {
  team_ = &team;
  outgoing_ = outgoing.parcels;
  incoming_ = incoming;
  cells_.prepare(team, outgoing, 1);
  co_await cells_.open();
  for (std::size_t step = 0; step <= cells_.rounds(); ++step) {
    if (step < cells_.rounds()) send(step);
    if (step > 0) collect(step - 1, true);
    if (step > 0 && team.spans_hosts()) {
      co_await transfers_[(step - 1) % 2].done(network_);
      collect(step - 1, false);
    }
    co_await cells_.meet(step, cells_.rounds());
  }
}

// Each rank starts with its successor, so that not all send to the same one at once.
void Alltoall::send(std::size_t round) {
  Transfers& transfers = transfers_[round % 2];
  for (int distance = 1; distance < team_->size(); ++distance) {
    const int peer = (team_->rank() + distance) % team_->size();
    if (team_->layout().host_of(peer) != team_->host()) {
      const std::size_t expected = cells_.portion(incoming_[peer], round).size();
      transfers.send(network_, team_->job_rank(peer), cells_.stage(peer, round));
      transfers.receive(network_, team_->job_rank(peer), {cells_.inbox(peer, round), expected});
    } else if (!cells_.in_arena()) {
      cells_.stage(peer, round);
    }
  }
}

void Alltoall::collect(std::size_t round, bool from_own_host) const {
  const int self = team_->rank();
  for (int source = 0; source < team_->size(); ++source) {
    if ((team_->layout().host_of(source) == team_->host()) != from_own_host) continue;
    const Pieces& parcel = incoming_[source];
    const Range portion = cells_.portion(parcel, round);
    if (!from_own_host) {
      parcel.write(portion, cells_.inbox(source, round));
      continue;
    }
    parcel.for_each(portion, [&](const Pieces::Span& span) {
      if (parcel.tensors()[span.tensor].output == nullptr) return;
      const std::byte* from =
          source == self ? outgoing_[self].input(span)
                         : cells_.find(team_->layout().local_rank(source), self, round, span);
      parcel.codec().decode(from, parcel.output(span), span.elements);
    });
  }
}

}  // namespace roundel::detail
