#pragma once

#include <map>
#include <mutex>

#include "sparse/lookup/command_exchange.hpp"
#include "sparse/table/access.hpp"
#include "sparse/table/planner.hpp"

namespace roundel::sparse::detail {

struct ContextState {
  explicit ContextState(const Engine& engine) : commands(engine), planner(engine.size()) {}

  [[nodiscard]] const Engine& engine() const { return commands.engine(); }
  /// The lock is also held while waiting for other ranks, which keeps the commands in one order.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() const {
    return std::unique_lock(*mutex);
  }
  /// Throws for a table of another context.
  [[nodiscard]] const TablePtr& own(const Table& table) const;

  /// Recursive, since a callback may call its table's methods while the lock is held.
  std::shared_ptr<std::recursive_mutex> mutex = std::make_shared<std::recursive_mutex>();
  CommandExchange commands;
  Planner planner;
  /// How many tables have had each name.
  std::map<std::string, std::uint64_t> names;
};

using ContextPtr = std::shared_ptr<ContextState>;

// How a rank that has joined takes part in the other ranks' commands.
void serve_lookup(ContextState& context, Inbox inbox, const Shards& shards);
void serve_gradient(const ContextState& context, const Inbox& inbox, const Shards& shards);
void serve_measure(const ContextState& context, const Inbox& inbox, const Shards& shards);
void serve_step(const ContextState& context, const Inbox& inbox, const Shards& shards);

}  // namespace roundel::sparse::detail
