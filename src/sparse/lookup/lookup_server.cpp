#include "sparse/lookup/lookup_server.hpp"

#include "kernels/codec.hpp"
#include "sparse/lookup/context_state.hpp"
#include "sparse/table/row_copier.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {
namespace {

Tensor exchange(const Engine& engine, Tensor rows, std::vector<std::int64_t> splits,
                std::size_t expected) {
  Tensor received = engine.empty({static_cast<std::int64_t>(expected)}, rows.dtype);
  await(engine.alltoall(std::move(rows), received,
                        {CommandExchange::name_for("rows"), std::move(splits)}));
  return received;
}

std::byte* bytes_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data); }

}  // namespace

LookupServer::LookupServer(Inbox inbox)
    : inbox_(std::move(inbox)), externals_(inbox_.tables.size()) {
  for (std::size_t index = 0; index < inbox_.tables.size(); ++index) {
    const TableState& table = *inbox_.tables[index];
    if (inbox_.lead().entries()[index].flag != 0) count_sightings(index);
    if (!table.is_external()) continue;
    ExternalRows& external = externals_[index];
    for (int rank = 0; rank < table.owners().size(); ++rank) {
      for (const std::int64_t key : asked_by(rank, index)) {
        if (external.index_of_key.try_emplace(key, external.positions.size()).second) {
          external.positions.push_back(table.owners().position_of(key));
        }
      }
    }
  }
}

void LookupServer::count_sightings(std::size_t table) const {
  for (const Payload& payload : inbox_.payloads) {
    const std::int64_t* sightings = payload.values<std::int64_t>(table);
    for (const std::int64_t key : payload.keys(table))
      inbox_.tables[table]->count_sightings(key, *sightings++);
  }
}

std::span<const std::int64_t> LookupServer::asked_by(int rank, std::size_t table) const {
  const Owners& owners = inbox_.tables[table]->owners();
  if (owners.is_replicated() && rank != owners.rank()) return {};
  return inbox_.payloads[rank].keys(table);
}

std::vector<Tensor> LookupServer::wanted() const {
  std::vector<Tensor> positions;
  for (std::size_t index = 0; index < externals_.size(); ++index) {
    if (inbox_.tables[index]->is_external())
      positions.push_back(tensor_of(externals_[index].positions));
  }
  return positions;
}

void LookupServer::take_external_rows(const std::vector<Tensor>& rows) {
  auto next = rows.begin();
  for (std::size_t index = 0; index < externals_.size(); ++index) {
    const TableState& table = *inbox_.tables[index];
    if (!table.is_external()) continue;
    const std::string what = fmt::format("the rows of table '{}'", table.name());
    if (next == rows.end()) refuse("{} are missing", what);
    ExternalRows& external = externals_[index];
    external.rows = floats_in(*next++, external.positions.size() * table.width(), what).data();
  }
}

const void* LookupServer::row(std::size_t table, std::int64_t key) const {
  const TableState& state = *inbox_.tables[table];
  if (state.is_external()) {
    return externals_[table].rows + externals_[table].index_of_key.at(key) * state.width();
  }
  const std::int64_t slot = state.slot_of(key);
  if (slot < 0) return state.zeros();
  return state.stored(0, slot);
}

Tensor LookupServer::exchange_rows(const Engine& engine, std::size_t expected, bool to_self) const {
  const auto for_each_request = [&](auto visit) {
    for (int rank = 0; rank < engine.size(); ++rank) {
      for (std::size_t table = 0; table < inbox_.tables.size(); ++table) {
        if (!to_self && rank == engine.rank()) continue;
        visit(rank, table, WireFormat(*inbox_.tables[table], compresses()));
      }
    }
  };
  std::vector<std::int64_t> splits(engine.size());
  std::int64_t total = 0;
  for_each_request([&](int rank, std::size_t table, WireFormat wire) {
    const auto floats = static_cast<std::int64_t>(asked_by(rank, table).size() * wire.floats);
    splits[rank] += floats;
    total += floats;
  });
  Tensor rows = engine.empty({total}, DType::Float32);
  auto* next = static_cast<float*>(rows.data);
  for_each_request([&](int rank, std::size_t table, WireFormat wire) {
    const TableState& state = *inbox_.tables[table];
    RowCopier move = wire.is_narrow ? RowCopier(state.width(), kernels().copy_narrow)
                                    : RowCopier(state.width(), state.row_kernels(), next, total);
    for (const std::int64_t key : asked_by(rank, table)) {
      move(std::exchange(next, next + wire.floats), row(table, key));
    }
  });

  const auto compression = static_cast<Compression>(inbox_.lead().header().detail);
  const roundel::detail::Codec codec(DType::Float32, compression);
  if (!codec.compresses()) return exchange(engine, std::move(rows), std::move(splits), expected);
  Tensor narrow = engine.empty({total}, codec.wire());
  codec.encode(bytes_of(rows), bytes_of(narrow), total);
  narrow = exchange(engine, std::move(narrow), std::move(splits), expected);
  rows = engine.empty(narrow.shape, DType::Float32);
  codec.decode(bytes_of(narrow), bytes_of(rows), expected);
  return rows;
}

void serve_lookup(ContextState& context, Inbox inbox, const Shards& shards) {
  LookupServer server(std::move(inbox));
  std::vector<Tensor> rows = server.wanted();
  for (auto next = rows.begin(); const TablePtr& table : server.inbox().tables) {
    if (!table->is_external()) continue;
    *next = shards.read(Access::handle<Table>(table), *next);
    ++next;
  }
  server.take_external_rows(rows);
  std::ignore = server.exchange_rows(context.engine(), 0, false);
}

}  // namespace roundel::sparse::detail
