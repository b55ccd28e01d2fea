#include "nccl/pending_jobs.hpp"

#include <algorithm>

#include "util/fail.hpp"

namespace roundel::nccl {

void PendingJobs::add() {
  roundel_mark* const end = event_pool_.record(stream_);
  const std::lock_guard lock(mutex_);
  pending_.push_back(end);
  ++enqueued_;
}

bool PendingJobs::retire() {
  const std::lock_guard lock(mutex_);
  for (; !pending_.empty(); pending_.pop_front(), ++finished_) {
    const cudaError_t status = cudaEventQuery(pending_.front()->event);
    if (status == cudaErrorNotReady || has_failed_) return true;
    check(status, "a kernel, of the program's or of Roundel's");
    event_pool_.recycle({&pending_.front(), 1});
  }
  return false;
}

void PendingJobs::follow(cudaStream_t stream, std::uint64_t jobs) {
  const unsigned long long id = id_of(stream);
  std::unique_lock lock(mutex_);
  if (jobs <= finished_ || (id == last_wait_.stream_id && jobs <= last_wait_.jobs)) return;
  followed_ = std::max(followed_.load(), jobs);
  if (has_failed_) {
    detail::fail(ErrorCode::Shutdown,
                 "the engine failed before the device had finished the operation");
  }
  cudaEvent_t end = pending_.at(jobs - finished_ - 1)->event;
  // Unlock, since the call blocks while the stream's queue is full. The event may be reused
  // meanwhile, but only after the job has finished.
  lock.unlock();
  check(cudaStreamWaitEvent(stream, end, 0), "making the tensor's stream wait");
  lock.lock();
  last_wait_ = {id, jobs};
}

bool PendingJobs::fail_rest() {
  has_failed_ = true;
  return followed_ > finished_;
}

}  // namespace roundel::nccl
