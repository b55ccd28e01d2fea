#include "collectives/reducescatter.hpp"

namespace roundel::detail {

// Step s stages round s, reduces round s - 1 within the host, and round s - 2 across hosts.
Task Reducescatter::run(Team& team, Reduction reduction, Cells::Plan shares) {
  team_ = &team;
  shares_ = shares.parcels;
  within_.emplace(reduction, team.layout(), team.spans_hosts() ? Stage::WithinHost : Stage::Whole);
  across_.emplace(reduction, team.layout(), Stage::AcrossHosts);
  cells_.prepare(team, shares, within_->partial_size());
  co_await cells_.open();
  const std::size_t rounds = cells_.rounds();
  const std::size_t last_step = rounds + (team.spans_hosts() ? 1 : 0);
  for (std::size_t step = 0; step <= last_step; ++step) {
    // A difference below zero wraps round, and so fails the comparison too.
    if (step < rounds && !cells_.in_arena()) stage(step);
    if (step - 1 < rounds && team.spans_hosts()) {
      exchange(step - 1);
    } else if (step - 1 < rounds) {
      reduce_within_host(team.rank(), step - 1);
      deliver(step - 1);
    }
    if (step - 2 < rounds && team.spans_hosts()) {
      co_await transfers_[step % 2].done(network_);
      reduce_across_hosts(step - 2);
      deliver(step - 2);
    }
    co_await cells_.meet(step, last_step);
  }
}

int Reducescatter::agent_of(int owner, int host) const {
  const std::vector<int>& ranks = team_->layout().ranks_on(host);
  return ranks[team_->layout().local_rank(owner) % ranks.size()];
}

void Reducescatter::stage(std::size_t round) const {
  for (int owner = 0; owner < team_->size(); ++owner) {
    if (agent_of(owner, team_->host()) != team_->rank()) cells_.stage(owner, round);
  }
}

void Reducescatter::reduce_within_host(int owner, std::size_t round) {
  const Pieces& share = shares_[owner];
  const Range portion = cells_.portion(share, round);
  if (share.compressed()) cells_.stage(owner, round);
  sources_.resize(team_->local_size());
  share.for_each(portion, [&](const Pieces::Span& span) {
    for (int local = 0; local < team_->local_size(); ++local) {
      const bool at_hand = local == team_->local_rank() && !share.compressed();
      sources_[local] = at_hand ? share.input(span) : cells_.find(local, owner, round, span);
    }
    const std::size_t offset = (span.position - portion.begin) * within_->partial_size();
    std::byte* const target =
        team_->spans_hosts() ? cells_.outbox(owner, round) + offset : result_of(span, round);
    (*within_)(sources_, {&target, 1}, span.elements);
  });
}

void Reducescatter::exchange(std::size_t round) {
  Transfers& transfers = transfers_[round % 2];
  const int self = team_->rank();
  const auto bytes_of = [&](int owner) {
    return cells_.portion(shares_[owner], round).size() * within_->partial_size();
  };
  for (int host = 0; host < team_->layout().host_count(); ++host) {
    if (host == team_->host()) continue;
    transfers.receive(network_, team_->job_rank(agent_of(self, host)),
                      {cells_.inbox(host, round), bytes_of(self)});
  }
  // This rank's own share comes last, so that the network works meanwhile.
  for (int distance = 1; distance <= team_->size(); ++distance) {
    const int owner = (self + distance) % team_->size();
    if (agent_of(owner, team_->host()) != self) continue;
    reduce_within_host(owner, round);
    if (owner == self) continue;
    transfers.send(network_, team_->job_rank(owner),
                   {cells_.outbox(owner, round), bytes_of(owner)});
  }
}

void Reducescatter::reduce_across_hosts(std::size_t round) {
  const Pieces& share = shares_[team_->rank()];
  const Range portion = cells_.portion(share, round);
  sources_.resize(team_->layout().host_count());
  share.for_each(portion, [&](const Pieces::Span& span) {
    const std::size_t offset = (span.position - portion.begin) * within_->partial_size();
    for (int host = 0; host < team_->layout().host_count(); ++host) {
      const bool own = host == team_->host();
      sources_[host] =
          (own ? cells_.outbox(team_->rank(), round) : cells_.inbox(host, round)) + offset;
    }
    std::byte* const target = result_of(span, round);
    (*across_)(sources_, {&target, 1}, span.elements);
  });
}

// No other rank reads the cell that a rank has for itself.
std::byte* Reducescatter::result_of(const Pieces::Span& span, std::size_t round) const {
  const Pieces& share = shares_[team_->rank()];
  if (!share.compressed()) return share.output(span);
  return cells_.cell(team_->local_rank(), team_->rank(), round) +
         (span.position - cells_.portion(share, round).begin) * share.element_size();
}

void Reducescatter::deliver(std::size_t round) const {
  const Pieces& share = shares_[team_->rank()];
  if (!share.compressed()) return;
  share.write(cells_.portion(share, round), cells_.cell(team_->local_rank(), team_->rank(), round));
}

}  // namespace roundel::detail
