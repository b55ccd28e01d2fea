// NCCL's calls.

#include <algorithm>
#include <cstdlib>
#include <set>
#include <thread>

#include "stand_in/call.hpp"
#include "stand_in/machine.hpp"
#include "stand_in/mailbox.hpp"

namespace stand_in {
namespace {

constexpr char kRendezvous = 'm';
constexpr char kCollective = 'c';
constexpr char kPair = 'p';

struct Communicator {
  Mailbox mailbox;
  int rank;
  int size;
  bool blocks;
  int gpu = current_gpu();
  ncclResult_t error = ncclSuccess;
  bool aborted = false;
  bool finalized = false;
  /// What is in progress; it returns whether it is complete.
  std::function<bool()> pending{};
  /// The start and the length of each registered buffer.
  std::map<const std::byte*, std::size_t> registered{};

  [[nodiscard]] std::string place_of(const void* data) const {
    const auto* address = static_cast<const std::byte*>(data);
    const std::lock_guard lock(Machine::get().mutex);
    for (const auto& [start, bytes] : registered) {
      if (start <= address && address < start + bytes)
        return ", registered at " + std::to_string(address - start);
    }
    return "";
  }
};

using Shared = std::shared_ptr<Communicator>;

/// A group of calls in its stream. Like NCCL's kernels, it blocks forever when something is amiss.
class Kernel {
 public:
  Kernel(Shared comm, std::vector<Call> calls) : comm_(std::move(comm)), calls_(std::move(calls)) {}

  bool operator()() {
    if (comm_->aborted) return true;
    if (comm_->error != ncclSuccess || controls().broken_gpu == comm_->gpu || !may_touch())
      return false;
    if (!std::exchange(has_sent_, true)) send();
    while (messages_.size() < due_.size()) {
      const auto [call, peer] = due_[messages_.size()];
      std::optional<std::string> message = comm_->mailbox.take(peer, channel_of(calls_[call]));
      if (!message) return false;
      if (!message->starts_with(calls_[call].heading())) {
        comm_->error = ncclInvalidUsage;
        return false;
      }
      messages_.push_back(std::move(*message));
    }
    std::erase_if(sent_, [](const auto& path) { return !std::filesystem::exists(path); });
    if (!sent_.empty()) return false;
    finish();
    return true;
  }

 private:
  static char channel_of(const Call& call) { return call.is_collective() ? kCollective : kPair; }

  [[nodiscard]] bool may_touch() const {
    return std::all_of(calls_.begin(), calls_.end(), [&](const Call& call) {
      return Machine::get().may_touch(comm_->gpu, call.input,
                                      call.input_bytes(comm_->rank, comm_->size)) &&
             Machine::get().may_touch(comm_->gpu, call.output, call.output_bytes(comm_->size));
    });
  }

  void send() {
    for (std::size_t index = 0; const Call& call : calls_) {
      for (int peer = 0; peer < comm_->size; ++peer) {
        if (!call.is_collective() && peer != call.peer) continue;
        if (call.kind != Call::Kind::Send) due_.emplace_back(index, peer);
        if (call.kind == Call::Kind::Receive) continue;
        sent_.push_back(comm_->mailbox.send(peer, channel_of(call),
                                            call.message(comm_->rank, comm_->size, peer)));
      }
      ++index;
    }
  }

  void finish() const {
    std::vector<std::vector<std::string_view>> received(calls_.size());
    for (std::size_t index = 0; const auto& [call, peer] : due_)
      received[call].push_back(
          std::string_view(messages_[index++]).substr(calls_[call].heading().size()));
    for (std::size_t index = 0; const Call& call : calls_) call.finish(received[index++]);
  }

  Shared comm_;
  std::vector<Call> calls_;
  bool has_sent_ = false;
  std::vector<std::filesystem::path> sent_;
  /// The call and the sender of each message that is to come.
  std::vector<std::pair<std::size_t, int>> due_;
  std::vector<std::string> messages_;
};

struct Group {
  int depth = 0;
  Shared comm;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
  ncclResult_t error = ncclSuccess;
};

thread_local Group group;

Shared& shared_of(ncclComm_t comm) { return *reinterpret_cast<Shared*>(comm); }

ncclResult_t add(Call call, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  ++controls().nccl_calls;
  const Shared& comm = shared_of(handle);
  const bool mixes = group.comm && (group.comm != comm || group.stream != stream);
  if (mixes || !call.is_valid(comm->rank, comm->size)) group.error = ncclInvalidArgument;
  group.comm = comm;
  group.stream = stream;
  call.registration = comm->place_of(call.input) + comm->place_of(call.output);
  if (!call.registration.empty()) ++controls().registered_calls;
  group.calls.push_back(std::move(call));
  return ncclGroupEnd();
}

/// All ranks send a message, and no two may be equal.
void rendezvous(Communicator& comm, const std::string& message) {
  for (int peer = 0; peer < comm.size; ++peer) comm.mailbox.send(peer, kRendezvous, message);
  comm.pending = [&comm, peer = 0, messages = std::set<std::string>()]() mutable {
    for (; peer < comm.size; ++peer) {
      const std::optional<std::string> next = comm.mailbox.take(peer, kRendezvous);
      if (!next) return false;
      if (!messages.insert(*next).second) comm.error = ncclInvalidUsage;
    }
    return true;
  };
}

ncclResult_t poll(Communicator& comm) {
  const std::lock_guard lock(Machine::get().mutex);
  if (controls().broken_gpu == comm.gpu) comm.error = ncclRemoteError;
  if (comm.aborted) return ncclInvalidUsage;
  if (comm.pending && controls().unconnected_gpu != comm.gpu && comm.pending())
    comm.pending = nullptr;
  return comm.error == ncclSuccess && comm.pending ? ncclInProgress : comm.error;
}

/// For a call that has left something in progress. It holds `comm`, which an abort would free.
ncclResult_t leave(const Shared comm) {  // NOLINT(*-unnecessary-value-param)
  if (!comm->blocks) return ncclInProgress;
  if (controls().unconnected_gpu == comm->gpu) ++controls().blocked_calls;
  ncclResult_t state = poll(*comm);
  for (; state == ncclInProgress; state = poll(*comm))
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  return state;
}

ncclResult_t end(ncclComm_t handle, bool abort) {
  const std::unique_ptr<Shared> owner(&shared_of(handle));
  const std::lock_guard lock(Machine::get().mutex);
  Communicator& comm = **owner;
  const bool is_ready = comm.finalized && !comm.pending;
  comm.aborted = true;
  comm.pending = nullptr;
  --controls().communicators;
  controls().registrations -= static_cast<int>(std::exchange(comm.registered, {}).size());
  std::error_code not_the_last;
  std::filesystem::remove(comm.mailbox.folder(), not_the_last);
  if (abort) std::filesystem::remove_all(comm.mailbox.folder(), not_the_last);
  return abort || is_ready ? ncclSuccess : ncclInvalidUsage;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;
using Kind = Call::Kind;

// NOLINTBEGIN(readability-identifier-naming,*-inconsistent-declaration-*): NCCL names these.
ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a network error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "says the stand-in"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  (std::filesystem::temp_directory_path() / "nccl-XXXXXX")
      .string()
      .copy(id->internal, sizeof *id - 1);
  return mkdtemp(id->internal) == nullptr ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const bool blocks = config->blocking != 0 && !controls().forces_nonblocking;
  if (!blocks) ++controls().nonblocking_communicators;
  auto* comm = new Shared(new Communicator{{id.internal, rank}, rank, size, blocks});
  *handle = reinterpret_cast<ncclComm_t>(comm);
  ++controls().communicators;
  const char* host = std::getenv("NCCL_HOSTID");
  rendezvous(**comm, std::to_string(current_gpu()) + " on " + (host == nullptr ? "" : host));
  return leave(*comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  *state = poll(*shared_of(handle));
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  std::unique_lock lock(Machine::get().mutex);
  const Shared comm = shared_of(handle);
  if (comm->pending || std::exchange(comm->finalized, true)) return ncclInvalidUsage;
  rendezvous(*comm, std::to_string(comm->rank));
  lock.unlock();
  return leave(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) { return end(handle, false); }

ncclResult_t ncclCommAbort(ncclComm_t handle) { return end(handle, true); }

ncclResult_t ncclCommRegister(ncclComm_t handle, void* data, std::size_t bytes,
                              void** registration) {
  const std::lock_guard lock(Machine::get().mutex);
  Communicator& comm = *shared_of(handle);
  if (!Machine::get().may_touch(comm.gpu, data, bytes) ||
      !comm.registered.emplace(static_cast<std::byte*>(data), bytes).second)
    return ncclInvalidUsage;
  *registration = data;
  ++controls().registrations;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t handle, void* registration) {
  const std::lock_guard lock(Machine::get().mutex);
  Communicator& comm = *shared_of(handle);
  const auto entry = comm.registered.extract(static_cast<std::byte*>(registration));
  // The memory must not have been freed first.
  if (!entry || !Machine::get().may_touch(comm.gpu, entry.key(), entry.mapped()))
    return ncclInvalidUsage;
  --controls().registrations;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group.depth > 0) return group.error;
  Group ended = std::exchange(group, {});
  if (!ended.comm || ended.error != ncclSuccess) return ended.error;
  std::unique_lock lock(Machine::get().mutex);
  Communicator& comm = *ended.comm;
  Stream& stream = Machine::get().stream_of(ended.stream, comm.gpu);
  if (comm.pending || comm.finalized || stream.gpu != comm.gpu) return ncclInvalidUsage;
  Machine::get().wait_for_room(stream, lock);
  comm.pending = [&stream, kernel = Kernel(ended.comm, std::move(ended.calls)),
                  polls_left = comm.blocks ? 0 : 1]() mutable {
    if (polls_left-- > 0) return false;
    stream.steps.emplace_back(std::move(kernel));
    return true;
  };
  lock.unlock();
  return leave(ended.comm);
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Allreduce, input, output, count, type, 0, op}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return add({Kind::Reducescatter, input, output, count, type, 0, op}, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Allgather, input, output, count, type}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Broadcast, input, output, count, type, root}, comm, stream);
}

ncclResult_t ncclSend(const void* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Send, input, nullptr, count, type, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Receive, nullptr, output, count, type, peer}, comm, stream);
}
// NOLINTEND(readability-identifier-naming,*-inconsistent-declaration-*)
