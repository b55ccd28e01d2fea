#include "nccl/runtime/event_pool.hpp"

#include <algorithm>

#include "util/fail.hpp"

namespace roundel::nccl {

unsigned long long id_of(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "looking at the tensor's stream");
  if (capture != cudaStreamCaptureStatusNone) {
    detail::refuse("a CUDA graph cannot capture a collective: run it outside the graph");
  }
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "looking at the tensor's stream");
  return id;
}

EventPool::~EventPool() {
  for (const auto& mark : all_) cudaEventDestroy(mark->event);
}

roundel_mark* EventPool::take_spare() {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) {
    auto mark = std::make_unique<roundel_mark>();
    check(cudaEventCreateWithFlags(&mark->event, cudaEventDisableTiming), "cudaEventCreate");
    return all_.emplace_back(std::move(mark)).get();
  }
  roundel_mark* const mark = spare_.back();
  spare_.pop_back();
  return mark;
}

roundel_mark* EventPool::record(cudaStream_t stream) {
  const unsigned long long id = id_of(stream);
  roundel_mark* const mark = take_spare();
  const std::lock_guard lock(recording_);
  check(cudaEventRecord(mark->event, stream), "recording an event in the tensor's stream");
  mark->stream_id = id;
  mark->serial = ++recorded_;
  return mark;
}

void EventPool::await(cudaStream_t stream, std::span<roundel_mark* const> marks) {
  std::vector<const roundel_mark*> latest;
  for (const roundel_mark* mark : marks) {
    const auto same_stream = std::find_if(
        latest.begin(), latest.end(),
        [&](const roundel_mark* other) { return other->stream_id == mark->stream_id; });
    if (same_stream == latest.end()) {
      latest.push_back(mark);
    } else if ((*same_stream)->serial < mark->serial) {
      *same_stream = mark;
    }
  }
  for (const roundel_mark* mark : latest)
    check(cudaStreamWaitEvent(stream, mark->event, 0), "waiting for the tensor's stream");
}

void EventPool::recycle(std::span<roundel_mark* const> marks) {
  const std::lock_guard lock(mutex_);
  spare_.insert(spare_.end(), marks.begin(), marks.end());
}

}  // namespace roundel::nccl
