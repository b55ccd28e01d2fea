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

MPI_Comm select(MPI_Comm parent, const std::vector<int>& ranks) {
  MPI_Comm comm = MPI_COMM_NULL;
  if (ranks.empty()) {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(parent, &comm, &request), "MPI_Comm_idup");
    await_mpi(request);
    return comm;
  }
  int own = 0;
  int size = 0;
  MPI_Comm_rank(parent, &own);
  MPI_Comm_size(parent, &size);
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
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group chosen = MPI_GROUP_NULL;
  MPI_Comm_group(parent, &all);
  MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen);
  // This blocks, since MPI has no nonblocking call that only the chosen ranks need to make.
  const int status = MPI_Comm_create_group(parent, chosen, 0, &comm);
  MPI_Group_free(&chosen);
  MPI_Group_free(&all);
  check_mpi(status, "MPI_Comm_create_group");
  return comm;
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm world) : world_(world) {
    MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world_, &rank_);
    MPI_Query_thread(&thread_level_);
    check_mpi(MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine_),
              "MPI_Comm_split_type");
    const int leader = gather(rank_, machine_).front();
    placement_.emplace(gather(leader, world_));
    int launched_as = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &launched_as);
    launcher_ranks_ = gather(launched_as, world_);
    note_job(placement_->size(), placement_->host_count() > 1);
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  ~MpiTransport() override {
    if (!queues_->outgoing.empty() || !queues_->incoming.empty()) keep_forever(queues_);
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    MPI_Comm_free(&machine_);
    MPI_Comm_free(&world_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const Layout& placement() const override { return *placement_; }
  [[nodiscard]] int launcher_rank(int rank) const override { return launcher_ranks_[rank]; }
  [[nodiscard]] bool takes_threads() const override { return thread_level_ == MPI_THREAD_MULTIPLE; }

  std::int64_t minimum(std::int64_t mine) override {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, &mine, 1, MPI_INT64_T, MPI_MIN, world_, &request),
              "MPI_Iallreduce");
    await_mpi(request);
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
    const Transfer transfer = new_transfer();
    check_mpi(MPI_Isend(bytes.data(), count_of(bytes), MPI_BYTE, peer, kDataTag, world_,
                        &requests_[transfer]),
              "MPI_Isend");
    return transfer;
  }

  Transfer receive(int peer, std::span<std::byte> bytes) override {
    const Transfer transfer = new_transfer();
    check_mpi(MPI_Irecv(bytes.data(), count_of(bytes), MPI_BYTE, peer, kDataTag, world_,
                        &requests_[transfer]),
              "MPI_Irecv");
    return transfer;
  }

  bool test(Transfer transfer) override {
    if (!test_mpi(requests_[transfer])) return false;
    spare_transfers_.push_back(transfer);
    return true;
  }

  // MPI cannot reliably cancel a send.
  void abandon(std::shared_ptr<void> memory) override {
    keep_forever(std::move(memory));
    give_up_on_mpi();
  }

  void post(int peer, std::string_view message) override {
    ControlMessage& control =
        queues_->outgoing.emplace_back(ControlMessage{peer, std::string(message)});
    check_mpi(MPI_Isend(control.text.data(), count_of(control.text), MPI_BYTE, peer, kControlTag,
                        world_, &control.request),
              "MPI_Isend");
  }

  bool fetch(int& peer, std::string& message) override {
    flushed();
    accept_message();
    // Deliver each peer's messages in the order in which they were sent.
    for (auto control = queues_->incoming.begin(); control != queues_->incoming.end(); ++control) {
      const bool has_earlier =
          std::any_of(queues_->incoming.begin(), control,
                      [&](const ControlMessage& o) { return o.peer == control->peer; });
      if (has_earlier || !test_mpi(control->request)) continue;
      peer = control->peer;
      message = std::move(control->text);
      queues_->incoming.erase(control);
      return true;
    }
    return false;
  }

  bool flushed() override {
    auto& outgoing = queues_->outgoing;
    while (!outgoing.empty() && test_mpi(outgoing.front().request)) outgoing.pop_front();
    return outgoing.empty();
  }

 private:
  struct ControlMessage {
    int peer;
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// These containers never move their elements, which MPI points into.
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
  static std::vector<T> gather(const T& mine, MPI_Comm comm) {
    int size = 0;
    MPI_Comm_size(comm, &size);
    std::vector<T> all(size);
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Iallgather(&mine, sizeof(T), MPI_BYTE, all.data(), sizeof(T), MPI_BYTE, comm, &request),
        "MPI_Iallgather");
    await_mpi(request);
    return all;
  }

  Transfer new_transfer() {
    if (spare_transfers_.empty()) {
      requests_.push_back(MPI_REQUEST_NULL);
      return requests_.size() - 1;
    }
    const Transfer transfer = spare_transfers_.back();
    spare_transfers_.pop_back();
    return transfer;
  }

  void accept_message() {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status;
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, kControlTag, world_, &found, &handle, &status),
              "MPI_Improbe");
    if (found == 0) return;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    ControlMessage& control =
        queues_->incoming.emplace_back(ControlMessage{status.MPI_SOURCE, std::string(bytes, 0)});
    check_mpi(MPI_Imrecv(control.text.data(), bytes, MPI_BYTE, &handle, &control.request),
              "MPI_Imrecv");
  }

  MPI_Comm world_;
  MPI_Comm machine_ = MPI_COMM_NULL;
  int rank_ = 0;
  int thread_level_ = 0;
  std::optional<Layout> placement_;
  std::vector<int> launcher_ranks_;
  std::vector<MPI_Request> requests_;
  std::vector<Transfer> spare_transfers_;
  std::shared_ptr<MessageQueues> queues_ = std::make_shared<MessageQueues>();
};

}  // namespace

std::unique_ptr<Transport> mpi_transport(std::optional<int> comm, const std::vector<int>& ranks) {
  MPI_Comm parent = comm ? MPI_Comm_f2c(*comm) : MPI_COMM_WORLD;
  if (parent == MPI_COMM_NULL) refuse("init: the communicator is MPI_COMM_NULL");
  return std::make_unique<MpiTransport>(select(parent, ranks));
}

}  // namespace roundel::detail
