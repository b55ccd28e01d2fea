#include "sparse/lookup/lookup_state.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;

void route(LookupState& lookup, const std::vector<Feature>& features) {
  std::vector<std::vector<std::int64_t>> ids;
  for (const Feature& feature : features) {
    const TablePtr& table = lookup.context->own(feature.table);
    const std::size_t index =
        std::ranges::find(lookup.requests, table, &LookupState::TableRequest::table) -
        lookup.requests.begin();
    if (index == lookup.requests.size()) {
      lookup.requests.push_back({table});
      ids.emplace_back();
    }
    lookup.requests[index].counts_keys |= feature.training && table->is_dynamic();
    lookup.outputs.push_back({index, Bags(feature, ids[index])});
  }
  for (std::size_t index = 0; auto& request : lookup.requests) {
    request.routes.emplace(*request.table, ids[index++]);
  }
  for (auto& [request, bags] : lookup.outputs) bags.follow(*lookup.requests[request].routes);
}

/// Returns which owner's keys to send to `rank`: normally its own. For a replicated table that
/// counts keys, this rank's keys go to every rank.
int owner_for(const LookupState::TableRequest& request, int rank) {
  const Owners& owners = request.table->owners();
  return owners.is_replicated() && request.counts_keys ? owners.rank() : rank;
}

Outbox pack_ids(const LookupState& lookup, Compression compression) {
  const int size = lookup.context->engine().size();
  Message message{Command::Lookup, static_cast<std::uint64_t>(compression)};
  message.entries.resize(size);
  for (int rank = 0; rank < size; ++rank) {
    for (const auto& request : lookup.requests) {
      Entry entry = entry_for(*request.table, request.counts_keys);
      entry.count = request.routes->keys_for(owner_for(request, rank)).size();
      entry.bytes_per_key = request.counts_keys ? sizeof(std::int64_t) : 0;
      message.entries[rank].push_back(entry);
    }
  }
  Outbox outbox = lookup.context->commands.prepare(message);
  for (std::size_t index = 0; const auto& request : lookup.requests) {
    const Routes& routes = *request.routes;
    const auto sightings = request.counts_keys ? routes.sightings() : std::vector<std::int64_t>();
    for (int rank = 0; const Payload& payload : outbox.payloads) {
      const int owner = owner_for(request, rank++);
      std::ranges::copy(routes.keys_for(owner), payload.keys(index).begin());
      if (!request.counts_keys) continue;
      std::copy_n(sightings.data() + routes.first_for(owner), routes.keys_for(owner).size(),
                  payload.values<std::int64_t>(index));
    }
    ++index;
  }
  return outbox;
}

/// Points each request at its rows. This rank's own are read where they lie, unless `copies_own`.
void fetch_rows(LookupState& lookup, const LookupServer& server, bool copies_own) {
  const Engine& engine = lookup.context->engine();
  const auto arrives = [&](int rank) { return copies_own || rank != engine.rank(); };
  std::size_t expected = 0;
  for (auto& request : lookup.requests) {
    const WireFormat wire(*request.table, server.compresses());
    request.rows.format = wire.is_narrow ? &request.table->row_kernels() : &kernels().float32;
    request.rows.by_key.reserve(request.routes->size());
    const std::size_t own = copies_own ? 0 : request.routes->keys_for(engine.rank()).size();
    expected += (request.routes->size() - own) * wire.floats;
  }
  lookup.received = server.exchange_rows(engine, expected, copies_own);
  const auto* next = static_cast<const float*>(lookup.received.data);
  for (int rank = 0; rank < engine.size(); ++rank) {
    for (std::size_t index = 0; auto& request : lookup.requests) {
      const std::size_t width = WireFormat(*request.table, server.compresses()).floats;
      for (const std::int64_t key : request.routes->keys_for(rank)) {
        request.rows.by_key.push_back(arrives(rank) ? std::exchange(next, next + width)
                                                    : server.row(index, key));
      }
      ++index;
    }
  }
}

}  // namespace

Lookup Context::lookup(const std::vector<Feature>& features, Compression rows_travel_as) const {
  const auto lock = state_->lock();
  auto lookup = std::make_shared<LookupState>(LookupState{state_});
  Outbox outbox;
  try {
    if (rows_travel_as > Compression::BFloat16) refuse("the compression is of no known kind");
    route(*lookup, features);
    outbox = pack_ids(*lookup, rows_travel_as);
  } catch (const Error& error) {
    outbox = state_->commands.prepare({Command::Lookup, 0, {{}}, error.what(), error.code()});
  }
  lookup->server.emplace(state_->commands.exchange(std::move(outbox)));
  lookup->serial = lookup->server->inbox().serial;
  return Access::handle<Lookup>(std::move(lookup));
}

std::vector<Table> Lookup::tables() const {
  std::vector<Table> tables;
  tables.reserve(state_->requests.size());
  for (const auto& request : state_->requests)
    tables.push_back(Access::handle<Table>(request.table));
  return tables;
}

std::vector<Tensor> Lookup::wanted() const {
  const auto lock = state_->context->lock();
  if (!state_->server) refuse("this lookup has finished");
  return state_->server->wanted();
}

std::vector<Tensor> Lookup::finish(const std::vector<Tensor>& external_rows) const {
  const auto lock = state_->context->lock();
  if (!state_->server) refuse("this lookup has finished");
  state_->server->take_external_rows(external_rows);
  const LookupServer server = *std::exchange(state_->server, std::nullopt);
  const bool is_weighted = std::ranges::any_of(
      state_->outputs, [](const auto& output) { return output.bags.is_weighted(); });
  // With compression, copy this rank's own rows too, so that a row is rounded the same way on every
  // owner.
  fetch_rows(*state_, server, is_weighted || server.compresses());

  std::size_t floats = 0;
  for (const auto& output : state_->outputs) floats += output.bags.output_size();
  std::vector<Tensor> outputs;
  for (const auto& [request, bags] : state_->outputs) {
    outputs.push_back(state_->context->engine().empty(bags.output_shape(), DType::Float32));
    bags.pool(state_->requests[request].rows, static_cast<float*>(outputs.back().data), floats);
  }
  if (!is_weighted) {
    state_->received = {};
    for (auto& request : state_->requests) request.rows = {};
  }
  return outputs;
}

}  // namespace roundel::sparse
