#include "collectives/broadcast_allgather.hpp"

#include <algorithm>
#include <span>

namespace roundel::detail {
namespace {

/// On one host, a board stays in the cache between its writers and its readers.
constexpr std::size_t kLocalBoardBytes = 256 * kKiB;

}  // namespace

void Spread::prepare(Team& team) {
  team_ = &team;
  hosts_ = team.layout().host_count();
  own_host_ = team.host();
  depth_ = team.spans_hosts() ? kMaxDepth : 2;
  board_bytes_ = team.slot_size() / depth_;
  if (!team.spans_hosts()) board_bytes_ = std::min(board_bytes_, kLocalBoardBytes);
  for (std::size_t index = 0; index < depth_; ++index) {
    rounds_[index].board = team.slot(0) + index * board_bytes_;
  }
}

// Step s writes round s and reads round s - (depth - 1); the ranks of a host meet between steps.
Task Spread::run(Team& team, std::vector<Source>& sources) {
  prepare(team);
  const Layout& layout = team_->layout();
  std::sort(sources.begin(), sources.end(), [&](const Source& left, const Source& right) {
    return std::pair(layout.host_of(left.rank), left.rank) <
           std::pair(layout.host_of(right.rank), right.rank);
  });
  planned_ = 0;
  const std::size_t lag = depth_ - 1;
  std::size_t rounds = 0;
  for (std::size_t step = 0; step < rounds + lag; ++step) {
    co_await team_->all_arrived();
    if (step == rounds && plan(rounds_[step % depth_], sources)) write(rounds_[rounds++ % depth_]);
    if (team_->spans_hosts() && team_->local_rank() == 0) co_await across_hosts(step, rounds);
    // A difference below zero wraps round, and so fails the comparison too.
    if (step - lag < rounds) read(rounds_[(step - lag) % depth_]);
    team_->arrive();
    if (step > 0 && step < rounds) co_await Breather{};
  }
}

bool Spread::plan(Round& round, const std::vector<Source>& sources) {
  const auto unfinished = [&](const Source& source) { return source.pieces.all().end > planned_; };
  const auto count = std::count_if(sources.begin(), sources.end(), unfinished);
  if (count == 0) return false;

  const std::size_t quota = board_bytes_ / static_cast<std::size_t>(count);
  round.cells.clear();
  std::size_t offset = 0;
  for (const Source& source : sources) {
    if (!unfinished(source)) continue;
    const Range bytes{planned_, std::min(planned_ + quota, source.pieces.all().end)};
    round.cells.push_back({&source, bytes, offset});
    offset += bytes.size();
  }
  planned_ += quota;
  const int first_host = team_->layout().host_of(round.cells.front().source->rank);
  const int last_host = team_->layout().host_of(round.cells.back().source->rank);
  round.only_host = first_host == last_host ? first_host : -1;
  return true;
}

void Spread::write(const Round& round) const {
  for (const Cell& cell : round.cells) {
    if (cell.source->rank != team_->rank()) continue;
    const Pieces& pieces = cell.source->pieces;
    if (team_->layout().size() > 1) pieces.publish(cell.bytes, round.board + cell.board_offset);
    pieces.for_each(cell.bytes, [&](const Pieces::Span& span) {
      const Pieces::Tensor& tensor = pieces.tensors()[span.tensor];
      if (tensor.output == nullptr || tensor.output == tensor.input) return;
      pieces.codec().decode(pieces.input(span), pieces.output(span), span.elements);
    });
  }
}

void Spread::read(const Round& round) const {
  for (const Cell& cell : round.cells) {
    if (cell.source->rank == team_->rank()) continue;
    cell.source->pieces.write(cell.bytes, round.board + cell.board_offset);
  }
}

Task Spread::across_hosts(std::size_t step, std::size_t rounds) {
  if (step - 1 < rounds) start_transfers(rounds_[(step - 1) % depth_]);
  if (step - 2 < rounds) {
    Round& round = rounds_[(step - 2) % depth_];
    co_await round.incoming.done(network_);
    if (round.only_host >= 0) forward(round);
  }
  if (step - 3 < rounds) co_await rounds_[(step - 3) % depth_].outgoing.done(network_);
}

// With sources on several hosts, each sends its cells to all others. From a single host that would
// take one link's time for each receiver, so the board travels down a binary tree instead.
void Spread::start_transfers(Round& round) {
  const Layout& layout = team_->layout();
  for (auto first = round.cells.begin(); first != round.cells.end();) {
    const int host = layout.host_of(first->source->rank);
    const auto end = std::find_if(first, round.cells.end(), [&](const Cell& cell) {
      return layout.host_of(cell.source->rank) != host;
    });
    const Cell& last = *std::prev(end);
    const std::span bytes(round.board + first->board_offset,
                          round.board + last.board_offset + last.bytes.size());
    first = end;

    if (host != own_host_) {
      const int distance = (own_host_ - host + hosts_) % hosts_;
      const int sender = round.only_host < 0 ? host : (host + (distance - 1) / 2) % hosts_;
      round.incoming.receive(network_, leader_of(sender), bytes);
    } else if (round.only_host < 0) {
      for (int distance = 1; distance < hosts_; ++distance) {
        round.outgoing.send(network_, leader_of((host + distance) % hosts_), bytes);
      }
    }
  }
}

void Spread::forward(Round& round) {
  const Cell& last = round.cells.back();
  const std::span bytes(round.board, last.board_offset + last.bytes.size());
  const int distance = (own_host_ - round.only_host + hosts_) % hosts_;
  for (int child = 2 * distance + 1; child <= 2 * distance + 2 && child < hosts_; ++child) {
    round.outgoing.send(network_, leader_of((round.only_host + child) % hosts_), bytes);
  }
}

}  // namespace roundel::detail
