#include "transport/mpi/mpi_transport.hpp"

#include <algorithm>
#include <deque>
#include <list>
#include <optional>

#include <fmt/ranges.h>

#include "transport/mpi/mpi_calls.hpp"
#include "transport/mpi/mpi_session.hpp"

namespace roundel::detail {
namespace {

constexpr int kDataTag = 1;
constexpr int kControlTag = 2;

Mpi::Comm select(Mpi::Comm parent, const std::vector<int>& ranks) {
  if (ranks.empty()) return mpi().comm_idup(parent, await_mpi);
  const int own = mpi().rank(parent);
  const int size = mpi().size(parent);
  for (const int rank : ranks) {
    if (rank < 0 || rank >= size)
      refuse("init: {} is not a rank: there are 0 to {}", rank, size - 1);
    if (std::count(ranks.begin(), ranks.end(), rank) > 1)
      refuse("init: rank {} is listed twice", rank);
  }
  if (std::find(ranks.begin(), ranks.end(), own) == ranks.end()) {
    refuse("init: rank {} is not among [{}]: each process must list itself", own,
           fmt::join(ranks, ", "));
  }
  // This blocks, since MPI has no nonblocking call that only the chosen ranks need to make.
  return mpi().comm_create_group(parent, ranks);
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(Mpi::Comm world)
      : world_(world), rank_(mpi_.rank(world)), takes_threads_(mpi_.takes_threads()) {
    mpi_.return_errors(world_);
    machine_ = mpi_.comm_split_by_host(world_);
    const int leader = gather(rank_, machine_).front();
    placement_.emplace(gather(leader, world_));
    launcher_ranks_ = gather(mpi_.rank(mpi_.world()), world_);
    note_job(placement_->size(), placement_->host_count() > 1);
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  ~MpiTransport() override {
    if (!queues_->outgoing.empty() || !queues_->incoming.empty()) keep_forever(queues_);
    try {
      if (mpi_.finalized()) return;
      mpi_.comm_free(machine_);
      mpi_.comm_free(world_);
    } catch (const Error&) {
      give_up_on_mpi();
    }
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const Layout& placement() const override { return *placement_; }
  [[nodiscard]] int launcher_rank(int rank) const override { return launcher_ranks_[rank]; }
  [[nodiscard]] bool takes_threads() const override { return takes_threads_; }

  std::int64_t minimum(std::int64_t mine) override {
    await_mpi(mpi_.iallreduce(&mine, 1, DType::Int64, Mpi::Op::Min, world_));
    return mine;
  }

  Mappings share(const std::shared_ptr<SharedMemory>& mine) override {
    Mappings mappings;
    for (const auto& address : gather(mine ? mine->address() : SharedMemory::Address{}, machine_)) {
      const bool own = static_cast<int>(mappings.memories.size()) == placement().local_rank(rank_);
      auto& memory = mappings.memories.emplace_back(own ? mine : nullptr);
      try {
        if (!own && address.size > 0) memory = SharedMemory::open(address);
      } catch (const Error& error) {
        mappings.problem = error.what();
      }
    }
    return mappings;
  }

  Transfer send(int peer, std::span<const std::byte> bytes) override {
    return as_transfer(mpi_.isend(bytes.data(), count_of(bytes), peer, kDataTag, world_));
  }

  Transfer receive(int peer, std::span<std::byte> bytes) override {
    return as_transfer(mpi_.irecv(bytes.data(), count_of(bytes), peer, kDataTag, world_));
  }

  bool test(Transfer transfer) override {
    auto request = static_cast<Mpi::Request>(transfer);
    return mpi_.test(request);
  }

  // MPI cannot reliably cancel a send, so its memory must stay alive.
  void abandon(std::shared_ptr<void> memory) override {
    keep_forever(std::move(memory));
    give_up_on_mpi();
  }

  void post(int peer, std::string_view message) override {
    ControlMessage& control =
        queues_->outgoing.emplace_back(ControlMessage{peer, std::string(message)});
    control.request =
        mpi_.isend(control.text.data(), count_of(control.text), peer, kControlTag, world_);
  }

  bool fetch(int& peer, std::string& message) override {
    flushed();
    accept_message();
    // Deliver each peer's messages in the order in which they were sent.
    for (auto control = queues_->incoming.begin(); control != queues_->incoming.end(); ++control) {
      const bool has_earlier =
          std::any_of(queues_->incoming.begin(), control,
                      [&](const ControlMessage& o) { return o.peer == control->peer; });
      if (has_earlier || !mpi_.test(control->request)) continue;
      peer = control->peer;
      message = std::move(control->text);
      queues_->incoming.erase(control);
      return true;
    }
    return false;
  }

  bool flushed() override {
    auto& outgoing = queues_->outgoing;
    while (!outgoing.empty() && mpi_.test(outgoing.front().request)) outgoing.pop_front();
    return outgoing.empty();
  }

 private:
  struct ControlMessage {
    int peer;
    std::string text;
    Mpi::Request request{};
  };

  /// MPI holds pointers to the elements, so these containers must never move them.
  struct MessageQueues {
    std::deque<ControlMessage> outgoing;
    std::list<ControlMessage> incoming;
  };

  static void keep_forever(std::shared_ptr<void> memory) {
    static auto& kept = *new std::vector<std::shared_ptr<void>>;
    kept.push_back(std::move(memory));
  }

  static int count_of(const auto& bytes) {
    if (!std::in_range<int>(bytes.size())) fail(ErrorCode::System, "a message exceeds 2 GiB");
    return static_cast<int>(bytes.size());
  }

  template <class T>
  static std::vector<T> gather(const T& mine, Mpi::Comm comm) {
    std::vector<T> all(mpi().size(comm));
    await_mpi(mpi().iallgather(&mine, all.data(), sizeof(T), comm));
    return all;
  }

  static Transfer as_transfer(Mpi::Request request) { return static_cast<Transfer>(request); }

  void accept_message() {
    const std::optional<Mpi::Message> message = mpi_.improbe(kControlTag, world_);
    if (!message) return;
    ControlMessage& control = queues_->incoming.emplace_back(
        ControlMessage{message->source, std::string(message->bytes, 0)});
    control.request = mpi_.imrecv(control.text.data(), *message);
  }

  Mpi& mpi_ = mpi();
  Mpi::Comm world_;
  Mpi::Comm machine_{};
  int rank_;
  bool takes_threads_;
  std::optional<Layout> placement_;
  std::vector<int> launcher_ranks_;
  std::shared_ptr<MessageQueues> queues_ = std::make_shared<MessageQueues>();
};

}  // namespace

std::unique_ptr<Transport> mpi_transport(std::optional<int> comm, const std::vector<int>& ranks) {
  const std::optional<Mpi::Comm> parent = comm ? mpi().comm_f2c(*comm) : mpi().world();
  if (!parent) refuse("init: the communicator is MPI_COMM_NULL");
  return std::make_unique<MpiTransport>(select(*parent, ranks));
}

}  // namespace roundel::detail
