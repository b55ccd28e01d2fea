#include <cmath>

#include "sparse/lookup/context_state.hpp"
#include "sparse/lookup/eviction.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace detail {
namespace {

/// The ranks' scales may differ by this fraction, since their rounding errors may differ.
constexpr double kTolerance = 1e-4;

std::vector<double> measure(const ContextState& context, const Inbox& inbox,
                            const std::function<double(const Table&)>& external) {
  std::vector<double> squares;
  for (const TablePtr& table : inbox.tables) {
    const double own = table->is_external() ? external(Access::handle<Table>(table))
                                            : table->gradient.squared_norm();
    squares.push_back(table->owners().counts() ? own : 0);
  }
  context.commands.add_up(squares);
  return squares;
}

void require_same(const TableState& table, const char* what, double first, double other,
                  std::size_t rank) {
  if (std::abs(other - first) > kTolerance * std::abs(first)) {
    fail(ErrorCode::Mismatch,
         "Mismatched step of table '{}': the {} is {} on rank {}, but {} on "
         "an earlier rank",
         table.name(), what, other, rank, first);
  }
}

/// All ranks use the same rate and scale, so that replicas stay bitwise identical.
std::vector<Step> agreed_steps(const Inbox& inbox) {
  std::vector<Step> steps;
  for (const TablePtr& table : inbox.tables) {
    const std::size_t index = steps.size();
    const Entry& lead = inbox.lead().entries()[index];
    const Step& step = steps.emplace_back(
        Step{Access::handle<Table>(table), lead.rate, inbox.factor(index), lead.flag != 0});
    for (std::size_t rank = 0; rank < inbox.payloads.size() && !step.skipped; ++rank) {
      if (inbox.payloads[rank].is_idle()) continue;
      const Entry& entry = inbox.payloads[rank].entries()[index];
      require_same(*table, "learning rate", step.rate, entry.rate, rank);
      require_same(*table, "gradient's scale", step.scale, entry.factor, rank);
    }
  }
  return steps;
}

void take(const ContextState& context, const Step& step) {
  TableState& table = *Access::state(step.table);
  if (!step.skipped && !table.is_external()) table.update(step.rate, step.scale);
  table.gradient.clear();
  if (step.skipped) return;
  table.set_steps(table.steps + 1);
  evict(context.commands, table);
}

}  // namespace

void serve_measure(const ContextState& context, const Inbox& inbox, const Shards& shards) {
  measure(context, inbox, shards.squared_norm);
}

void serve_step(const ContextState& context, const Inbox& inbox, const Shards& shards) {
  for (const Step& step : agreed_steps(inbox)) {
    if (step.table.options().external) shards.step(step);
    take(context, step);
  }
}

}  // namespace detail

using namespace detail;

std::vector<double> Context::squared_norms(const std::vector<Table>& tables,
                                           const std::vector<double>& external) const {
  const auto lock = state_->lock();
  Message message{Command::Measure};
  for (const Table& table : tables)
    message.entries.front().push_back(entry_for(*state_->own(table)));
  const auto is_external = [](const Table& table) { return table.options().external; };
  if (std::ranges::count_if(tables, is_external) != std::ssize(external)) {
    refuse("squared_norms needs a number for each external table");
  }
  auto next = external.begin();
  return measure(*state_, state_->commands.exchange(message),
                 [&](const Table&) { return *next++; });
}

void Context::step(const std::vector<Step>& steps) const {
  const auto lock = state_->lock();
  Message message{Command::Step};
  for (const Step& step : steps) {
    const TableState& table = *state_->own(step.table);
    if (!table.is_external() && table.options().optimizer.kind == Optimizer::Kind::None) {
      refuse("table '{}' has no optimizer", table.name());
    }
    if (!table.is_external() && !(step.rate >= 0 && std::isfinite(step.rate))) {
      refuse("table '{}': {} is not a learning rate", table.name(), step.rate);
    }
    Entry& entry = message.entries.front().emplace_back(entry_for(table, step.skipped));
    entry.rate = step.rate;
    entry.factor = step.scale;
  }
  for (const Step& step : agreed_steps(state_->commands.exchange(message))) take(*state_, step);
}

}  // namespace roundel::sparse
