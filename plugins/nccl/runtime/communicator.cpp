#include "nccl/runtime/communicator.hpp"

#include <bit>
#include <utility>

namespace roundel::nccl {

void Communicator::create_unique_id(roundel_token& invitation) {
  ncclUniqueId id{};
  Library::get().check(Library::get().unique_id(&id), "ncclGetUniqueId");
  invitation = std::bit_cast<roundel_token>(id);
}

Communicator::~Communicator() {
  if (comm_ != nullptr) nccl_.abort(comm_);
}

void Communicator::connect(const roundel_token& invitation) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  await(nccl_.init(&comm_, size_, std::bit_cast<ncclUniqueId>(invitation), rank_, &config),
        "connecting the GPUs");
}

void Communicator::disconnect() {
  await(nccl_.finalize(comm_), "ncclCommFinalize");
  nccl_.check(nccl_.destroy(std::exchange(comm_, nullptr)), "ncclCommDestroy");
}

void Communicator::check() const { static_cast<void>(in_progress("the background")); }

void Communicator::run_grouped(
    std::string_view what,
    const std::function<ncclResult_t(const Library&, ncclComm_t)>& calls) const {
  nccl_.check(nccl_.group_start(), what);
  const ncclResult_t result = calls(nccl_, comm_);
  // This also reports the failure of any call in the group.
  const ncclResult_t ending = nccl_.group_end();
  nccl_.check(result, what);
  await(ending, what);
}

bool Communicator::in_progress(std::string_view what) const {
  ncclResult_t state = ncclSuccess;
  nccl_.check(nccl_.state(comm_, &state), "ncclCommGetAsyncError");
  return nccl_.check(state, what);
}

void Communicator::await(ncclResult_t result, std::string_view what) const {
  nccl_.check(result, what);
  while (in_progress(what)) pause_();
}

}  // namespace roundel::nccl
