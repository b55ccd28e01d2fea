#include "collectives/alltoall.hpp"

namespace roundel::detail {

// Step s sends round s and collects round s - 1.
Task Alltoall::run(ActiveGroup& group, PeerStaging::Plan outgoing,
                   std::span<const FusedView> incoming) {
  group_ = &group;
  outgoing_ = outgoing.payloads;
  incoming_ = incoming;
  peer_staging_.prepare(group, outgoing, 1);
  co_await peer_staging_.open();
  for (std::size_t step = 0; step <= peer_staging_.rounds(); ++step) {
    if (step < peer_staging_.rounds()) send(step);
    if (step > 0) collect(step - 1, true);
    if (step > 0 && group.spans_hosts()) {
      co_await transfers_[(step - 1) % 2].done(network_);
      collect(step - 1, false);
    }
    co_await peer_staging_.end_step(step, peer_staging_.rounds());
  }
}

// Each rank starts with its successor, so that not all send to the same one at once.
void Alltoall::send(std::size_t round) {
  Transfers& transfers = transfers_[round % 2];
  for (int distance = 1; distance < group_->size(); ++distance) {
    const int peer = (group_->rank() + distance) % group_->size();
    if (group_->layout().host_of(peer) != group_->host()) {
      const std::size_t expected = peer_staging_.portion(incoming_[peer], round).size();
      transfers.send(network_, group_->job_rank(peer), peer_staging_.stage(peer, round));
      transfers.receive(network_, group_->job_rank(peer),
                        {peer_staging_.inbox(peer, round), expected});
    } else if (!peer_staging_.in_arena()) {
      peer_staging_.stage(peer, round);
    }
  }
}

void Alltoall::collect(std::size_t round, bool from_own_host) const {
  const int self = group_->rank();
  for (int source = 0; source < group_->size(); ++source) {
    if ((group_->layout().host_of(source) == group_->host()) != from_own_host) continue;
    const FusedView& payload = incoming_[source];
    const Range portion = peer_staging_.portion(payload, round);
    if (!from_own_host) {
      payload.write(portion, peer_staging_.inbox(source, round));
      continue;
    }
    payload.for_each(portion, [&](const FusedView::Span& span) {
      if (payload.tensors()[span.tensor].output == nullptr) return;
      const std::byte* from =
          source == self
              ? outgoing_[self].input(span)
              : peer_staging_.find(group_->layout().local_rank(source), self, round, span);
      payload.copy_out(span, from);
    });
  }
}

}  // namespace roundel::detail
