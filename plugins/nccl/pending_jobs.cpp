#include "nccl/pending_jobs.hpp"

namespace roundel::nccl {

void PendingJobs::add() {
  roundel_mark* const end = event_pool_.record(stream_);
  const std::lock_guard lock(mutex_);
  pending_.push_back({end});
  ++enqueued_;
}

bool PendingJobs::retire() {
  const std::lock_guard lock(mutex_);
  for (; !pending_.empty(); pending_.pop_front(), ++finished_) {
    const cudaError_t status = cudaEventQuery(pending_.front().end->event);
    if (status == cudaErrorNotReady) return true;
    check(status, "a kernel, of the program's or of Roundel's");
    event_pool_.recycle({&pending_.front().end, 1});
  }
  return false;
}

void PendingJobs::follow(cudaStream_t stream, std::uint64_t jobs) {
  const unsigned long long id = id_of(stream);
  const std::lock_guard lock(mutex_);
  if (jobs <= finished_) return;
  PendingJob& job = pending_.at(jobs - finished_ - 1);
  if (job.last_follower == id) return;
  check(cudaStreamWaitEvent(stream, job.end->event, 0), "making the tensor's stream wait");
  job.last_follower = id;
}

}  // namespace roundel::nccl
