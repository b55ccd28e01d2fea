#include "pending_jobs.hpp"

namespace roundel::nccl {

void Flights::add() {
  roundel_mark* const end = marks_.record(stream_);
  const std::lock_guard lock(mutex_);
  flights_.push_back({end});
  ++enqueued_;
}

bool Flights::retire() {
  const std::lock_guard lock(mutex_);
  for (; !flights_.empty(); flights_.pop_front(), ++finished_) {
    const cudaError_t status = cudaEventQuery(flights_.front().end->event);
    if (status == cudaErrorNotReady) return true;
    check(status, "a kernel, of the program's or of Roundel's");
    marks_.recycle({&flights_.front().end, 1});
  }
  return false;
}

void Flights::follow(cudaStream_t stream, std::uint64_t jobs) {
  const unsigned long long id = id_of(stream);
  const std::lock_guard lock(mutex_);
  if (jobs <= finished_) return;
  Flight& flight = flights_.at(jobs - finished_ - 1);
  if (flight.last_follower == id) return;
  check(cudaStreamWaitEvent(stream, flight.end->event, 0), "making the tensor's stream wait");
  flight.last_follower = id;
}

}  // namespace roundel::nccl
