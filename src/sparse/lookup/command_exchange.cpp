#include "sparse/lookup/command_exchange.hpp"

#include <array>
#include <cmath>
#include <cstring>

#include <fmt/ranges.h>

#include "roundel/sparse/context.hpp"
#include "sparse/table/tensors.hpp"
#include "util/byte_count.hpp"
#include "util/names.hpp"

namespace roundel::sparse {
namespace {

thread_local void (*interrupt_check)() = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

namespace detail {
namespace {

constexpr std::chrono::milliseconds kInterruptPeriod{50};
constexpr std::array kEventTypes{"has joined",
                                 "looks rows up in",
                                 "runs backward through",
                                 "ends backward for",
                                 "steps",
                                 "gathers",
                                 "saves",
                                 "loads"};

std::size_t padded(std::size_t bytes) { return roundel::detail::round_up(bytes, 64); }

std::size_t key_bytes(const Entry& entry) { return padded(entry.count * sizeof(std::int64_t)); }

std::size_t body_bytes(const Entry& entry) {
  return key_bytes(entry) + padded(entry.count * entry.bytes_per_key);
}

std::size_t head_bytes(std::size_t entries, std::size_t text_bytes) {
  return padded(sizeof(Payload::Header) + entries * sizeof(Entry) + text_bytes);
}

bool agree(const Payload& left, const Payload& right) {
  const auto same = [](const Entry& ours, const Entry& theirs) {
    return std::tie(ours.table, ours.signature, ours.flag) ==
           std::tie(theirs.table, theirs.signature, theirs.flag);
  };
  return left.header().command == right.header().command &&
         left.header().detail == right.header().detail &&
         std::ranges::equal(left.entries(), right.entries(), same);
}

}  // namespace

Payload::Payload(std::byte* data) : data_(data) { find_entries(); }

Payload::Payload(std::byte* data, const Header& header, std::span<const Entry> entries,
                 std::string_view text)
    : data_(data) {
  std::memcpy(data, &header, sizeof header);
  auto* const end = std::ranges::copy(std::as_bytes(entries), data + sizeof header).out;
  std::ranges::copy(std::as_bytes(std::span(text)), end);
  find_entries();
}

std::size_t Payload::bytes_for(std::span<const Entry> entries, std::size_t text_bytes) {
  std::size_t bytes = head_bytes(entries.size(), text_bytes);
  for (const Entry& entry : entries) bytes += body_bytes(entry);
  return bytes;
}

void Payload::find_entries() {
  std::byte* start = data_ + head_bytes(header().entries, header().text_bytes);
  for (const Entry& entry : entries())
    starts_.push_back(std::exchange(start, start + body_bytes(entry)));
}

std::span<const Entry> Payload::entries() const {
  return {reinterpret_cast<Entry*>(data_ + sizeof(Header)), header().entries};
}

std::string_view Payload::text() const {
  return {reinterpret_cast<const char*>(entries().data() + header().entries), header().text_bytes};
}

std::span<std::int64_t> Payload::keys(std::size_t entry) const {
  if (is_idle()) return {};
  return {reinterpret_cast<std::int64_t*>(starts_[entry]), entries()[entry].count};
}

std::byte* Payload::values_of(std::size_t entry) const {
  return is_idle() ? nullptr : starts_[entry] + key_bytes(entries()[entry]);
}

double Inbox::factor(std::size_t entry) const {
  for (const Payload& payload : payloads) {
    if (!payload.is_idle() && !std::isnan(payload.entries()[entry].factor)) {
      return payload.entries()[entry].factor;
    }
  }
  return 1;
}

Entry entry_for(const TableState& table, bool flag) {
  return {.table = table.id(),
          .signature = table.signature(),
          .flag = flag ? 1U : 0U,
          .loads = table.loads,
          .fill_checksum = table.fill_checksum};
}

void await(const Work& work) {
  while (interrupt_check != nullptr && !work.wait_for(kInterruptPeriod)) interrupt_check();
  work.wait();
}

void CommandExchange::enter(const TablePtr& table) {
  std::erase_if(tables_, [](const auto& entry) { return entry.second.expired(); });
  tables_[table->id()] = table;
}

TablePtr CommandExchange::find(std::uint64_t id) const {
  const auto entry = tables_.find(id);
  return entry == tables_.end() ? nullptr : entry->second.lock();
}

std::string CommandExchange::name_for(std::string_view purpose) {
  return fmt::format("{}{}", roundel::detail::kServedPrefix, purpose);
}

Outbox CommandExchange::prepare(const Message& message) const {
  const auto entries_for = [&](int rank) {
    return std::span(message.entries[message.entries.size() == 1 ? 0 : rank]);
  };
  Outbox outbox;
  std::int64_t total = 0;
  for (int rank = 0; rank < engine_.size(); ++rank) {
    total += outbox.splits.emplace_back(Payload::bytes_for(entries_for(rank), message.text.size()));
  }
  outbox.buffer = engine_.empty({total}, DType::UInt8);
  auto* data = static_cast<std::byte*>(outbox.buffer.data);
  for (int rank = 0; rank < engine_.size(); ++rank) {
    const Payload::Header header{
        message.command, static_cast<std::uint32_t>(entries_for(rank).size()), message.detail,
        message.error ? static_cast<std::uint64_t>(*message.error) : 0, message.text.size()};
    outbox.payloads.emplace_back(data, header, entries_for(rank), message.text);
    data += outbox.splits[rank];
  }
  return outbox;
}

Inbox CommandExchange::send(Outbox outbox) {
  Work work = engine_.alltoall(std::move(outbox.buffer),
                               {name_for(std::to_string(commands_)), std::move(outbox.splits)});
  return {std::move(work), commands_++};
}

void CommandExchange::unpack(Inbox& inbox) const {
  auto* data = static_cast<std::byte*>(inbox.work.wait().data);
  for (const std::int64_t bytes : inbox.work.received_splits()) {
    const Payload& payload = inbox.payloads.emplace_back(std::exchange(data, data + bytes));
    if (const std::uint64_t error = payload.header().error) {
      fail(static_cast<ErrorCode>(error), "{} (on rank {})", payload.text(),
           inbox.payloads.size() - 1);
    }
  }
  while (inbox.lead().is_idle() && inbox.leader + 1 < inbox.payloads.size()) ++inbox.leader;
  require_agreement(inbox);
}

bool CommandExchange::is_valid(Inbox inbox) const {
  try {
    unpack(inbox);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void CommandExchange::receive(Inbox& inbox) const {
  await(inbox.work);
  unpack(inbox);
  for (const Entry& entry : inbox.lead().entries()) {
    const TablePtr table = inbox.tables.emplace_back(find(entry.table));
    if (!table || table->signature() != entry.signature) {
      fail(ErrorCode::Mismatch, "Mismatched tables: rank {} {}, but rank {} has no such table",
           inbox.leader, describe(inbox.lead()), engine_.rank());
    }
  }
}

Inbox CommandExchange::exchange(Outbox outbox) {
  Inbox inbox = send(std::move(outbox));
  receive(inbox);
  return inbox;
}

void CommandExchange::require_agreement(const Inbox& inbox) const {
  const bool needs_all = inbox.lead().header().command >= Command::Gather;
  for (std::size_t rank = 0; rank < inbox.payloads.size(); ++rank) {
    const Payload& payload = inbox.payloads[rank];
    if (payload.is_idle() && !needs_all) continue;
    if (agree(payload, inbox.lead())) {
      if (rank != inbox.leader) require_written_alike(inbox, rank);
      continue;
    }
    fail(ErrorCode::Mismatch,
         "Mismatched use of tables: rank {} {}, but rank {} {}. All ranks must create the same "
         "tables, and look up, run backward and step alike, with an empty batch if need be",
         inbox.leader, describe(inbox.lead()), rank, describe(payload));
  }
}

void CommandExchange::require_written_alike(const Inbox& inbox, std::size_t rank) const {
  if (inbox.lead().header().command == Command::Load) return;  // It overwrites all rows.
  for (std::size_t index = 0; const Entry& ours : inbox.lead().entries()) {
    const Entry& theirs = inbox.payloads[rank].entries()[index++];
    const auto name = [&] {
      const TablePtr table = find(ours.table);
      return table ? table->name() : "?";
    };
    if (ours.loads != theirs.loads) {
      fail(
          ErrorCode::Mismatch,
          "Mismatched loads or writes of table '{}': rank {} has made {}, but rank {} has made {}. "
          "Each rank sets only its own rows, and mirror() does not copy those. Load or write on "
          "all ranks, before any calls join()",
          name(), inbox.leader, ours.loads, rank, theirs.loads);
    }
    if (ours.fill_checksum != 0 && ours.fill_checksum == theirs.fill_checksum) {
      refuse(
          "ranks {} and {} have filled their shards of table '{}' with the same numbers, as from "
          "one seed, so its rows repeat. Leave the shard alone, and give the table an initializer",
          inbox.leader, rank, name());
    }
  }
}

std::string CommandExchange::describe(const Payload& payload) const {
  const Command command = payload.header().command;
  std::string text = kEventTypes.at(static_cast<std::size_t>(command));
  for (const char* separator = " "; const Entry& entry : payload.entries()) {
    text += std::exchange(separator, ", ");
    const TablePtr table = find(entry.table);
    if (!table) {
      text += "a table of another name";
    } else if (table->signature() == entry.signature) {
      text += detail::describe(table->options());
    } else {
      text += fmt::format("'{}' with other options", table->name());
    }
    if (entry.flag != 0) text += command == Command::Lookup ? " in training" : " and skips it";
  }
  const std::uint64_t detail = payload.header().detail;
  if (command == Command::Gradient) text += fmt::format(" for lookup #{}", detail);
  if (command == Command::Lookup && detail != 0) {
    text += fmt::format(" as {}", to_string(static_cast<Compression>(detail)));
  }
  return text;
}

std::vector<std::string> CommandExchange::together(Command command,
                                                   const std::function<std::string()>& action,
                                                   const std::vector<TablePtr>& tables) {
  Message message{command};
  for (const TablePtr& table : tables) message.entries.front().push_back(entry_for(*table));
  try {
    message.text = action();
  } catch (const Error& error) {
    std::tie(message.error, message.text) = std::pair(error.code(), error.what());
  } catch (const std::exception& error) {
    std::tie(message.error, message.text) = std::pair(ErrorCode::System, error.what());
  }
  const Inbox inbox = exchange(message);
  std::vector<std::string> texts;
  texts.reserve(inbox.payloads.size());
  for (const Payload& payload : inbox.payloads) texts.emplace_back(payload.text());
  return texts;
}

void CommandExchange::add_up(std::span<double> values) const {
  const Tensor sums = tensor_on_heap(DType::Float64, {std::ssize(values)});
  std::ranges::copy(values, elements<double>(sums).begin());
  await(engine_.allreduce(sums, {name_for("sums"), ReduceOp::Sum}));
  std::ranges::copy(elements<double>(sums), values.begin());
}

}  // namespace detail
}  // namespace roundel::sparse
