#include "sparse/lookup/lookup_state.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace detail {

struct BackwardState {
  /// A table whose gradient is wanted.
  struct TableGradient {
    std::size_t request;
    GradientOptions options;
    /// It starts out as this rank's gradient for the keys that it owns, so that gradient is never
    /// sent.
    RowSums sums;
    /// Whether any of the table's features has a gradient on this rank.
    bool has_gradient = false;
  };

  std::shared_ptr<const LookupState> lookup;
  std::vector<TableGradient> targets{};
  std::vector<Tensor> weight_gradients{};
  std::optional<Inbox> inbox{};
  std::vector<bool> reached{};
};

namespace {

using TableGradient = BackwardState::TableGradient;

/// A rank sends to itself only for a replicated table, so that all replicas add in the same order.
std::span<const std::int64_t> keys_sent(const LookupState::TableRequest& request, int rank) {
  const Owners& owners = request.table->owners();
  if (owners.is_replicated()) return request.routes->keys_for(owners.rank());
  return rank == owners.rank() ? std::span<const std::int64_t>() : request.routes->keys_for(rank);
}

Outbox prepare(const BackwardState& backward) {
  const LookupState& lookup = *backward.lookup;
  Message message{Command::Gradient, lookup.serial};
  message.entries.resize(lookup.context->engine().size());
  for (int rank = 0; auto& entries : message.entries) {
    for (const TableGradient& target : backward.targets) {
      const auto& request = lookup.requests[target.request];
      Entry& entry = entries.emplace_back(entry_for(*request.table));
      entry.factor = target.options.carry;
      if (!target.has_gradient) continue;
      entry.count = keys_sent(request, rank).size();
      entry.bytes_per_key = request.table->width() * sizeof(float);
    }
    ++rank;
  }
  return lookup.context->commands.prepare(message);
}

/// Where the sum for each of the request's keys goes.
std::vector<float*> places_of_sums(const LookupState::TableRequest& request, TableGradient& target,
                                   const Outbox& outbox, std::size_t entry) {
  const Owners& owners = request.table->owners();
  std::vector<float*> places;
  places.reserve(request.routes->size());
  for (int rank = 0; rank < owners.size(); ++rank) {
    const Payload& payload = outbox.payloads[rank];
    std::ranges::copy(keys_sent(request, rank), payload.keys(entry).begin());
    auto* first = payload.values<float>(entry);
    const std::span<const std::int64_t> keys = request.routes->keys_for(rank);
    if (rank == owners.rank() && !owners.is_replicated()) {
      // A rank receives about as many keys as it sends.
      target.sums.reserve(request.routes->size() + request.routes->size() / 4);
      target.sums.begin_with(keys);
      first = target.sums.row(0);
    }
    for (std::size_t at = 0; at < keys.size(); ++at) {
      places.push_back(first + at * request.table->width());
    }
  }
  return places;
}

void pack(const LookupState& lookup, TableGradient& target, std::span<const float* const> gradients,
          const Outbox& outbox, std::size_t entry) {
  if (!target.has_gradient) return;
  const auto& request = lookup.requests[target.request];
  const std::size_t width = request.table->width();
  const std::vector<float*> sums = places_of_sums(request, target, outbox, entry);
  std::vector<std::uint8_t> begun(sums.size());
  for (std::size_t index = 0; const auto& output : lookup.outputs) {
    const float* const gradient = gradients[index++];
    if (output.request != target.request || gradient == nullptr) continue;
    output.bags.scatter_gradient(gradient, static_cast<float>(target.options.scale), sums, begun);
  }
  const Owners& owners = request.table->owners();
  for (std::size_t key = 0; key < sums.size(); ++key) {
    if (begun[key] == 0) std::fill_n(sums[key], width, 0.F);
  }
  for (int rank = 0; rank < owners.size() && owners.is_replicated() && !sums.empty(); ++rank) {
    if (rank == owners.rank()) continue;
    std::copy_n(sums.front(), sums.size() * width, outbox.payloads[rank].values<float>(entry));
  }
}

/// Adds the received gradients. The table keeps the sums if `is_kept`; otherwise they are returned.
std::optional<Rows> deliver(const Inbox& inbox, std::size_t entry, RowSums sums, bool is_kept) {
  TableState& table = *inbox.tables[entry];
  for (const Payload& payload : inbox.payloads)
    sums.add(payload.keys(entry), payload.values<float>(entry));
  if (table.is_dynamic()) sums.keep_if([&](std::int64_t key) { return table.slot_of(key) >= 0; });
  if (is_kept && !table.is_external()) {
    table.gradient.absorb(std::move(sums), inbox.factor(entry));
    return std::nullopt;
  }
  Rows rows = sums.take();
  if (table.is_external()) {
    for (std::int64_t& key : elements<std::int64_t>(rows.keys)) key = table.slot_of(key);
  }
  return rows;
}

}  // namespace

void serve_gradient(const ContextState& context, const Inbox& inbox, const Shards& shards) {
  for (std::size_t entry = 0; const TablePtr& table : inbox.tables) {
    if (const auto rows = deliver(inbox, entry, {context.engine(), table->width()}, true)) {
      shards.add_gradient(Access::handle<Table>(table), *rows, inbox.factor(entry));
    }
    ++entry;
  }
}

}  // namespace detail

using namespace detail;

Backward Lookup::backward(const std::vector<std::optional<Tensor>>& gradients,
                          const std::vector<GradientOptions>& options) const {
  ContextState& context = *state_->context;
  const auto lock = context.lock();
  if (state_->server) refuse("a lookup must finish before its backward pass");
  if (gradients.size() != state_->outputs.size() ||
      (!options.empty() && options.size() != state_->requests.size())) {
    refuse("backward needs a gradient for each feature, and options for each table or none");
  }
  auto backward = std::make_shared<BackwardState>(BackwardState{state_});
  std::vector<const float*> values;
  std::vector<bool> has_gradient(state_->requests.size());
  backward->reached = has_gradient;
  for (const auto& [request, bags] : state_->outputs) {
    const std::optional<Tensor>& given = gradients[values.size()];
    if (given) has_gradient[request] = true;
    values.push_back(given ? floats_in(*given, bags.output_size(), "a gradient").data() : nullptr);
    backward->weight_gradients.push_back(
        bags.weight_gradient(state_->requests[request].rows, values.back()));
  }
  for (std::size_t index = 0; index < state_->requests.size(); ++index) {
    const GradientOptions own = options.empty() ? GradientOptions() : options[index];
    if (!own.wanted) continue;
    backward->targets.push_back({index,
                                 own,
                                 {context.engine(), state_->requests[index].table->width()},
                                 has_gradient[index]});
  }
  if (!backward->targets.empty()) {
    Outbox outbox = prepare(*backward);
    for (std::size_t entry = 0; TableGradient& target : backward->targets) {
      pack(*state_, target, values, outbox, entry++);
    }
    backward->inbox = context.commands.send(std::move(outbox));
  }
  return Access::handle<Backward>(std::move(backward));
}

const std::vector<Tensor>& Backward::weight_gradients() const noexcept {
  return state_->weight_gradients;
}

const std::vector<bool>& Backward::reached() const noexcept { return state_->reached; }

std::vector<std::optional<Rows>> Backward::finish() const {
  const LookupState& lookup = *state_->lookup;
  const auto lock = lookup.context->lock();
  std::vector<std::optional<Rows>> gradients(lookup.requests.size());
  if (state_->targets.empty()) return gradients;
  if (!state_->inbox) refuse("this backward pass has finished");
  Inbox inbox = *std::exchange(state_->inbox, std::nullopt);
  lookup.context->commands.receive(inbox);
  for (std::size_t entry = 0; TableGradient& target : state_->targets) {
    state_->reached[target.request] =
        std::ranges::any_of(inbox.payloads, [&](const Payload& payload) {
          return !payload.is_idle() && payload.entries()[entry].bytes_per_key > 0;
        });
    gradients[target.request] =
        deliver(inbox, entry++, std::move(target.sums), target.options.kept);
  }
  return gradients;
}

}  // namespace roundel::sparse
