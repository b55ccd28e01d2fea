#include "transport/mpi_network.hpp"

#include <deque>
#include <list>
#include <optional>

#include "transport/mpi_calls.hpp"
#include "transport/mpi_session.hpp"

namespace roundel::detail {
namespace {

constexpr int kDataTag = 1;
constexpr int kControlTag = 2;

class MpiNetwork final : public Network {
 public:
  MpiNetwork() {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(MPI_COMM_WORLD, &world_, &request), "MPI_Comm_idup");
    await_mpi(request);
    MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world_, &rank_);
    check_mpi(MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine_),
              "MPI_Comm_split_type");
    const int leader = gather(rank_, machine_).front();
    placement_.emplace(gather(leader, world_));
  }

  MpiNetwork(const MpiNetwork&) = delete;
  MpiNetwork& operator=(const MpiNetwork&) = delete;

  ~MpiNetwork() override {
    if (!mail_->outgoing.empty() || !mail_->incoming.empty()) keep_forever(mail_);
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    MPI_Comm_free(&machine_);
    MPI_Comm_free(&world_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const Layout& placement() const override { return *placement_; }

  bool everyone(bool agrees) override {
    int all = agrees ? 1 : 0;
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_MIN, world_, &request),
              "MPI_Iallreduce");
    await_mpi(request);
    return all != 0;
  }

  Shares share(const std::shared_ptr<SharedMemory>& mine) override {
    Shares shares;
    for (const auto& address : gather(mine ? mine->address() : SharedMemory::Address{}, machine_)) {
      const bool own = static_cast<int>(shares.memories.size()) == placement().local_rank(rank_);
      auto& memory = shares.memories.emplace_back(own ? mine : nullptr);
      try {
        if (!own && address.size > 0) memory = SharedMemory::open(address);
      } catch (const Error& error) {
        shares.problem = error.what();
      }
    }
    return shares;
  }

  void require_threads() const override {
    int level = 0;
    MPI_Query_thread(&level);
    if (level == MPI_THREAD_MULTIPLE) return;
    fail(ErrorCode::System,
         "across hosts Roundel needs MPI_THREAD_MULTIPLE, but MPI was started with less: ask "
         "MPI_Init_thread for it, or let Roundel start MPI");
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
    Letter& letter = mail_->outgoing.emplace_back(Letter{peer, std::string(message)});
    check_mpi(MPI_Isend(letter.text.data(), count_of(letter.text), MPI_BYTE, peer, kControlTag,
                        world_, &letter.request),
              "MPI_Isend");
  }

  bool fetch(int& peer, std::string& message) override {
    flushed();
    accept_letter();
    // One sender's letters complete in order, or wait here for their elders.
    for (auto letter = mail_->incoming.begin(); letter != mail_->incoming.end(); ++letter) {
      const bool has_elder = std::any_of(mail_->incoming.begin(), letter,
                                         [&](const Letter& o) { return o.peer == letter->peer; });
      if (has_elder || !test_mpi(letter->request)) continue;
      peer = letter->peer;
      message = std::move(letter->text);
      mail_->incoming.erase(letter);
      return true;
    }
    return false;
  }

  bool flushed() override {
    auto& outgoing = mail_->outgoing;
    while (!outgoing.empty() && test_mpi(outgoing.front().request)) outgoing.pop_front();
    return outgoing.empty();
  }

 private:
  struct Letter {
    int peer;
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// These containers never move their elements, which MPI points into.
  struct Mail {
    std::deque<Letter> outgoing;
    std::list<Letter> incoming;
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

  void accept_letter() {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status;
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, kControlTag, world_, &found, &handle, &status),
              "MPI_Improbe");
    if (found == 0) return;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Letter& letter = mail_->incoming.emplace_back(Letter{status.MPI_SOURCE, std::string(bytes, 0)});
    check_mpi(MPI_Imrecv(letter.text.data(), bytes, MPI_BYTE, &handle, &letter.request),
              "MPI_Imrecv");
  }

  MPI_Comm world_ = MPI_COMM_NULL;
  MPI_Comm machine_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::optional<Layout> placement_;
  std::vector<MPI_Request> requests_;
  std::vector<Transfer> spare_transfers_;
  std::shared_ptr<Mail> mail_ = std::make_shared<Mail>();
};

}  // namespace

std::unique_ptr<Network> mpi_network() { return std::make_unique<MpiNetwork>(); }

}  // namespace roundel::detail
