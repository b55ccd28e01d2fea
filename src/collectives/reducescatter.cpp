#include "collectives/reducescatter.hpp"

namespace roundel::detail {

// Step s stages round s, reduces round s - 1 within the host, and round s - 2 across hosts.
Task Reducescatter::run(ActiveGroup& group, Reduction reduction, PeerStaging::Plan shares) {
  group_ = &group;
  shares_ = shares.payloads;
  within_.emplace(reduction, group.layout(),
                  group.spans_hosts() ? Stage::WithinHost : Stage::Whole);
  across_.emplace(reduction, group.layout(), Stage::AcrossHosts);
  peer_staging_.prepare(group, shares, within_->partial_size());
  co_await peer_staging_.open();
  const std::size_t rounds = peer_staging_.rounds();
  const std::size_t last_step = rounds + (group.spans_hosts() ? 1 : 0);
  for (std::size_t step = 0; step <= last_step; ++step) {
    // The subtraction is unsigned, so a negative result wraps around and fails the comparison.
    if (step < rounds && !peer_staging_.in_arena()) stage(step);
    if (step - 1 < rounds && group.spans_hosts()) {
      exchange(step - 1);
    } else if (step - 1 < rounds) {
      reduce_within_host(group.rank(), step - 1);
      deliver(step - 1);
    }
    if (step - 2 < rounds && group.spans_hosts()) {
      co_await transfers_[step % 2].done(network_);
      reduce_across_hosts(step - 2);
      deliver(step - 2);
    }
    co_await peer_staging_.end_step(step, last_step);
  }
}

int Reducescatter::delegate_of(int owner, int host) const {
  const std::vector<int>& ranks = group_->layout().ranks_on(host);
  return ranks[group_->layout().local_rank(owner) % ranks.size()];
}

void Reducescatter::stage(std::size_t round) const {
  for (int owner = 0; owner < group_->size(); ++owner) {
    if (delegate_of(owner, group_->host()) != group_->rank()) peer_staging_.stage(owner, round);
  }
}

void Reducescatter::reduce_within_host(int owner, std::size_t round) {
  const FusedView& share = shares_[owner];
  const Range portion = peer_staging_.portion(share, round);
  if (share.compressed()) peer_staging_.stage(owner, round);
  sources_.resize(group_->local_size());
  share.for_each(portion, [&](const FusedView::Span& span) {
    for (int local = 0; local < group_->local_size(); ++local) {
      const bool at_hand = local == group_->local_rank() && !share.compressed();
      sources_[local] = at_hand ? share.input(span) : peer_staging_.find(local, owner, round, span);
    }
    const std::size_t offset = (span.position - portion.begin) * within_->partial_size();
    std::byte* const target = group_->spans_hosts() ? peer_staging_.outbox(owner, round) + offset
                                                    : result_of(span, round);
    (*within_)(sources_, {&target, 1}, span.elements);
  });
}

void Reducescatter::exchange(std::size_t round) {
  Transfers& transfers = transfers_[round % 2];
  const int self = group_->rank();
  const auto bytes_of = [&](int owner) {
    return peer_staging_.portion(shares_[owner], round).size() * within_->partial_size();
  };
  for (int host = 0; host < group_->layout().host_count(); ++host) {
    if (host == group_->host()) continue;
    transfers.receive(network_, group_->job_rank(delegate_of(self, host)),
                      {peer_staging_.inbox(host, round), bytes_of(self)});
  }
  // This rank's own share comes last, so that the network works meanwhile.
  for (int distance = 1; distance <= group_->size(); ++distance) {
    const int owner = (self + distance) % group_->size();
    if (delegate_of(owner, group_->host()) != self) continue;
    reduce_within_host(owner, round);
    if (owner == self) continue;
    transfers.send(network_, group_->job_rank(owner),
                   {peer_staging_.outbox(owner, round), bytes_of(owner)});
  }
}

void Reducescatter::reduce_across_hosts(std::size_t round) {
  const FusedView& share = shares_[group_->rank()];
  const Range portion = peer_staging_.portion(share, round);
  sources_.resize(group_->layout().host_count());
  share.for_each(portion, [&](const FusedView::Span& span) {
    const std::size_t offset = (span.position - portion.begin) * within_->partial_size();
    for (int host = 0; host < group_->layout().host_count(); ++host) {
      const bool own = host == group_->host();
      sources_[host] =
          (own ? peer_staging_.outbox(group_->rank(), round) : peer_staging_.inbox(host, round)) +
          offset;
    }
    std::byte* const target = result_of(span, round);
    (*across_)(sources_, {&target, 1}, span.elements);
  });
}

// No other rank reads the region that a rank has for itself.
std::byte* Reducescatter::result_of(const FusedView::Span& span, std::size_t round) const {
  const FusedView& share = shares_[group_->rank()];
  if (!share.compressed()) return share.output(span);
  return peer_staging_.region(group_->local_rank(), group_->rank(), round) +
         (span.position - peer_staging_.portion(share, round).begin) * share.element_size();
}

void Reducescatter::deliver(std::size_t round) const {
  const FusedView& share = shares_[group_->rank()];
  if (!share.compressed()) return;
  share.write(peer_staging_.portion(share, round),
              peer_staging_.region(group_->local_rank(), group_->rank(), round));
}

}  // namespace roundel::detail
