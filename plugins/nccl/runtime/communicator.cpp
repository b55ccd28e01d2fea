#include "nccl/runtime/communicator.hpp"

#include <bit>
#include <future>
#include <memory>

#include "nccl/runtime/cuda.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::nccl {
namespace {

struct Abort {
  void operator()(ncclComm_t comm) const { Library::get().abort(comm); }
};

using OwnedComm = std::unique_ptr<ncclComm, Abort>;

/// NCCL_COMM_BLOCKING=0 makes every communicator of the process nonblocking.
void await(ncclResult_t result, std::string_view what, auto&& get_comm) {
  const Library& nccl = Library::get();
  while (result == ncclInProgress) nccl.check(nccl.state(get_comm(), &result), what);
  nccl.check(result, what);
}

OwnedComm connect(int gpu, int rank, int size, ncclUniqueId id) {
  check(dedicate_thread_to(gpu), "cudaSetDevice");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = nullptr;
  const ncclResult_t result = Library::get().init(&comm, size, id, rank, &config);
  OwnedComm owner(comm);
  await(result, "connecting the GPUs", [&] { return comm; });
  return owner;
}

}  // namespace

void Communicator::create_unique_id(roundel_token& unique_id) {
  ncclUniqueId id{};
  Library::get().check(Library::get().unique_id(&id), "ncclGetUniqueId");
  unique_id = std::bit_cast<roundel_token>(id);
}

// A blocking init that waits for a lost rank cannot be aborted. So it runs in its own thread, which
// can be abandoned.
Communicator::Communicator(int gpu, int rank, int size, const roundel_token& unique_id,
                           const std::function<void()>& pause)
    : rank_(rank), size_(size) {
  std::packaged_task<OwnedComm()> task(
      [=, id = std::bit_cast<ncclUniqueId>(unique_id)] { return connect(gpu, rank, size, id); });
  std::future<OwnedComm> connected = task.get_future();
  detail::start_without_signals("roundel-connect", std::move(task)).detach();
  while (connected.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) pause();
  comm_ = connected.get().release();
}

void Communicator::register_memory(const std::shared_ptr<RegisteredMemory>& memory) {
  const auto [entry, is_new] = registrations_.try_emplace(memory);
  if (!is_new) return;
  nccl_.check(
      nccl_.registration().add(handle(), memory->nccl_address(), memory->bytes(), &entry->second),
      "registering a bucket, which ROUNDEL_REGISTER_BUCKETS=0 avoids");
}

void Communicator::deregister_if(auto&& is_due) {
  std::erase_if(registrations_, [&](const auto& entry) {
    if (!is_due(*entry.first)) return false;
    nccl_.check(nccl_.registration().remove(handle(), entry.second), "ncclCommDeregister");
    return true;
  });
}

void Communicator::deregister_released() {
  deregister_if([](const RegisteredMemory& memory) { return memory.is_released.load(); });
}

void Communicator::disconnect() {
  deregister_if([](const RegisteredMemory&) { return true; });
  await(nccl_.finalize(handle()), "ncclCommFinalize", [this] { return handle(); });
  if (ncclComm_t comm = comm_.exchange(nullptr))
    nccl_.check(nccl_.destroy(comm), "ncclCommDestroy");
}

void Communicator::abort() { const OwnedComm aborted(comm_.exchange(nullptr)); }

void Communicator::check() const {
  ncclResult_t state = ncclSuccess;
  nccl_.check(nccl_.state(handle(), &state), "ncclCommGetAsyncError");
  nccl_.check(state, "the background");
}

void Communicator::run_grouped(
    std::string_view what,
    const std::function<ncclResult_t(const Library&, ncclComm_t)>& calls) const {
  ncclComm_t comm = handle();
  nccl_.check(nccl_.group_start(), what);
  const ncclResult_t result = calls(nccl_, comm);
  // This also reports the failure of any call in the group.
  const ncclResult_t ending = nccl_.group_end();
  nccl_.check(result, what);
  await(ending, what, [this] { return handle(); });
}

ncclComm_t Communicator::handle() const {
  ncclComm_t comm = comm_;
  if (comm == nullptr) detail::fail(ErrorCode::Shutdown, "NCCL's communicator has been aborted");
  return comm;
}

}  // namespace roundel::nccl
