// All table traffic is one sequence of *commands*. Each is an alltoall whose payloads name the
// command, so ranks that disagree find out, and a rank that has joined can follow along.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>

#include "roundel/engine.hpp"
#include "sparse/table/table_state.hpp"

namespace roundel::sparse::detail {

enum class Command : std::uint32_t { Idle, Lookup, Gradient, Measure, Step, Gather, Save, Load };

/// The part of a payload that describes one table. Ranks must agree on the fields before `count`.
struct Entry {
  std::uint64_t table = 0;
  std::uint64_t signature = 0;
  /// Lookup: whether it trains. Step: whether it is skipped.
  std::uint64_t flag = 0;
  /// How many keys follow, and how many bytes follow them for each.
  std::uint64_t count = 0;
  std::uint64_t bytes_per_key = 0;
  double rate = 0;
  double factor = 1;
  /// See Table::count_load and Table::set_fill_checksum.
  std::uint64_t loads = 0;
  std::uint64_t fill_checksum = 0;
};

/// The data that one rank sends to one other rank in a command.
class Payload {
 public:
  struct Header {
    Command command = Command::Idle;
    std::uint32_t entries = 0;
    /// Ranks must agree on this. For Lookup, the compression. For Gradient, which lookup it is for.
    std::uint64_t detail = 0;
    /// An ErrorCode, or zero. The text is then its message.
    std::uint64_t error = 0;
    std::uint64_t text_bytes = 0;
  };

  /// Views a payload that has been received.
  explicit Payload(std::byte* data);
  /// Writes all but the keys and their values.
  Payload(std::byte* data, const Header& header, std::span<const Entry> entries,
          std::string_view text);
  static std::size_t bytes_for(std::span<const Entry> entries, std::size_t text_bytes);

  [[nodiscard]] const Header& header() const { return *reinterpret_cast<Header*>(data_); }
  [[nodiscard]] bool is_idle() const { return header().command == Command::Idle; }
  [[nodiscard]] std::span<const Entry> entries() const;
  [[nodiscard]] std::string_view text() const;
  /// Empty for every entry if the payload's command is Idle.
  [[nodiscard]] std::span<std::int64_t> keys(std::size_t entry) const;
  template <class T>
  [[nodiscard]] T* values(std::size_t entry) const {
    return reinterpret_cast<T*>(values_of(entry));
  }

 private:
  void find_entries();
  [[nodiscard]] std::byte* values_of(std::size_t entry) const;

  std::byte* data_;
  std::vector<std::byte*> starts_;
};

struct Message {
  Command command = Command::Idle;
  std::uint64_t detail = 0;
  /// For each rank, or one list for all.
  std::vector<std::vector<Entry>> entries{{}};
  std::string text{};
  std::optional<ErrorCode> error{};
};

/// A command that has not been sent. Its payloads are ready for their keys and values.
struct Outbox {
  Tensor buffer;
  std::vector<std::int64_t> splits;
  std::vector<Payload> payloads;
};

/// A command that all ranks agree on.
struct Inbox {
  Work work;
  std::uint64_t serial = 0;
  /// Indexed by the sending rank.
  std::vector<Payload> payloads{};
  std::vector<TablePtr> tables{};
  /// The first rank that has not joined, if there is one.
  std::size_t leader = 0;

  [[nodiscard]] const Payload& lead() const { return payloads[leader]; }
  /// The factor from the first rank that gave one, or 1.
  [[nodiscard]] double factor(std::size_t entry) const;
};

Entry entry_for(const TableState& table, bool flag = false);

class CommandExchange {
 public:
  explicit CommandExchange(Engine engine) : engine_(std::move(engine)) {}

  [[nodiscard]] const Engine& engine() const { return engine_; }
  void enter(const TablePtr& table);
  /// Returns null if there is none.
  [[nodiscard]] TablePtr find(std::uint64_t id) const;

  [[nodiscard]] Outbox prepare(const Message& message) const;
  /// Returns an inbox that receive() must fill.
  Inbox send(Outbox outbox);
  /// Throws on all ranks if they disagree, or one has sent an error.
  void receive(Inbox& inbox) const;
  /// For an inbox that has arrived: whether all ranks agreed and none sent an error.
  [[nodiscard]] bool is_valid(Inbox inbox) const;
  Inbox exchange(Outbox outbox);
  Inbox exchange(const Message& message) { return exchange(prepare(message)); }

  /// For commands that need all ranks. Returns each rank's result of `action`. If it threw on some
  /// ranks, all ranks throw the first one's error.
  std::vector<std::string> together(Command command, const std::function<std::string()>& action,
                                    const std::vector<TablePtr>& tables = {});
  /// An allreduce in which ranks that have joined take part.
  void add_up(std::span<double> values) const;
  /// For an operation that follows a command, and that ranks that have joined take part in.
  static std::string name_for(std::string_view purpose);

 private:
  /// Throws the same on all ranks.
  void unpack(Inbox& inbox) const;
  void require_agreement(const Inbox& inbox) const;
  void require_written_alike(const Inbox& inbox, std::size_t rank) const;
  [[nodiscard]] std::string describe(const Payload& payload) const;

  Engine engine_;
  std::uint64_t commands_ = 0;
  std::map<std::uint64_t, std::weak_ptr<TableState>> tables_;
};

/// Lets the thread's interrupt check run meanwhile.
void await(const Work& work);

}  // namespace roundel::sparse::detail
