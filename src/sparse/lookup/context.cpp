#include "sparse/lookup/context_state.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {

using namespace detail;

const TablePtr& ContextState::own(const Table& table) const {
  const TablePtr& state = Access::state(table);
  if (commands.find(state->id()) != state) {
    refuse("table '{}' is from before a shutdown(): save it before, and load a new one",
           state->name());
  }
  return state;
}

Context::Context(const Engine& engine) : state_(std::make_shared<ContextState>(engine)) {}

Table Context::create(TableOptions options) const {
  const auto lock = state_->lock();
  for (int number = 0; options.name.empty(); ++number) {
    const std::string name = number == 0 ? "table" : fmt::format("table_{}", number);
    if (!state_->names.contains(name)) options.name = name;
  }
  check(options, state_->engine().size());
  options.placement = state_->planner.choose(options);
  const std::uint64_t id = hash_of(options.name, state_->names[options.name]++);
  state_->planner.add(options);
  auto table =
      std::make_shared<TableState>(std::move(options), id, state_->engine(), state_->mutex);
  state_->commands.enter(table);
  return Access::handle<Table>(std::move(table));
}

Table Context::find(std::uint64_t id) const {
  const auto lock = state_->lock();
  TablePtr table = state_->commands.find(id);
  if (!table) refuse("the table has been deleted, or is from before a shutdown()");
  return Access::handle<Table>(std::move(table));
}

bool Context::has_had_tables() const {
  const auto lock = state_->lock();
  return !state_->names.empty();
}

std::string Context::plan(const std::vector<Table>& tables) const {
  const auto lock = state_->lock();
  std::vector<TableOptions> options;
  options.reserve(tables.size());
  for (const Table& table : tables) options.push_back(state_->own(table)->options());
  return Planner::describe(options, state_->engine().size());
}

void Context::serve(const Shards& shards) const {
  const auto lock = state_->lock();
  while (true) {
    Inbox inbox = state_->commands.send(state_->commands.prepare({}));
    await(inbox.work);
    // The other ranks raise their own errors. If they shut down because of one, this rank's next
    // wait fails.
    if (!state_->commands.is_valid(inbox)) continue;
    state_->commands.receive(inbox);
    for (const TablePtr& table : inbox.tables) {
      const bool can_reach =
          shards.read && shards.add_gradient && shards.squared_norm && shards.step;
      if (table->is_external() && !can_reach) {
        refuse("table '{}' is external, so serve() needs all its callbacks", table->name());
      }
    }
    switch (inbox.lead().header().command) {
      case Command::Lookup: serve_lookup(*state_, std::move(inbox), shards); break;
      case Command::Gradient: serve_gradient(*state_, inbox, shards); break;
      case Command::Measure: serve_measure(*state_, inbox, shards); break;
      case Command::Step: serve_step(*state_, inbox, shards); break;
      default: return;
    }
  }
}

}  // namespace roundel::sparse
