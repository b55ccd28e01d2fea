#include "nccl/worker.hpp"

#include <chrono>

#include "util/byte_count.hpp"
#include "util/fail.hpp"
#include "util/thread.hpp"

namespace roundel::nccl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// How long the worker yields before it sleeps. Jobs come in bursts, and waking a thread takes
/// longer than a small collective.
constexpr auto kYieldTime = 200us;
constexpr auto kBusyPeriod = 500us;
constexpr auto kIdlePeriod = 200ms;
/// A call of NCCL's that takes longer than this is waiting for another rank.
constexpr auto kTimeToPark = 300ms;

bool reduces(const roundel_job& job) {
  return job.kind == ROUNDEL_JOB_ALLREDUCE || job.kind == ROUNDEL_JOB_REDUCESCATTER;
}

void* fusion_buffer(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes),
        fmt::format("allocating the fusion buffer of {}", detail::format_byte_count(bytes)));
  return data;
}

}  // namespace

Worker::Worker(int index, cudaStream_t stream, std::size_t buffer_bytes, EventPool& event_pool,
               PendingJobs& pending_jobs, RegisteredAllocations& registered)
    : index_(index),
      stream_(stream),
      buffer_bytes_(buffer_bytes),
      buffer_(fusion_buffer(buffer_bytes), cudaFree),
      event_pool_(event_pool),
      pending_jobs_(pending_jobs),
      registered_(registered),
      thread_(detail::start_without_signals("roundel-nccl", [this] { run(); })) {}

void Worker::start(const roundel_job& job) {
  Job copy{job, {job.marks, job.marks + job.mark_count}};
  const std::size_t element_size = reduces(job) ? size_of(static_cast<DType>(job.dtype)) : 1;
  if (job.registered != 0) {
    const std::vector<roundel_piece> pieces = registered_pieces(*job.parcels, copy);
    copy.views.emplace_back(roundel_parcel{pieces.data(), pieces.size()}, element_size);
  } else {
    for (const roundel_parcel& fused : std::span(job.parcels, job.parcel_count))
      copy.views.emplace_back(fused, element_size);
  }
  if (job.positions != nullptr) copy.positions.assign(job.positions, job.positions + job.size);
  if (job.kind == ROUNDEL_JOB_CONNECT) copy.unique_id = *job.invitation;
  const std::lock_guard lock(mutex_);
  job_ = std::move(copy);
  unique_id_ = job.invitation;
  has_job_ = true;
  wake_.notify_one();
}

std::vector<roundel_piece> Worker::registered_pieces(const roundel_parcel& fused, Job& job) {
  std::vector<roundel_piece> pieces;
  for (const roundel_piece& piece : std::span(fused.pieces, fused.count)) {
    void* const address = job.registered.emplace_back(registered_.at(piece.input))->nccl_address();
    pieces.push_back({address, address, piece.bytes});
  }
  return pieces;
}

void Worker::check_health() const {
  if (failed_) throw Error(*failure_);
}

void Worker::forget_job() {
  const std::lock_guard lock(mutex_);
  unique_id_ = nullptr;
}

// Aborting a communicator frees it, so first wait for the worker to return from NCCL. If it stays
// blocked in a call, abort anyway, since nothing else can release it.
void Worker::stop() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
  wake_.wait_for(lock, kTimeToPark, [&] { return has_parked_; });
  const Groups groups = groups_;
  lock.unlock();
  // Abort all groups in parallel, since an abort may wait for the whole device, including another
  // group's kernel.
  std::vector<std::thread> aborts;
  for (const auto& entry : groups) {
    aborts.push_back(detail::start_without_signals(
        "roundel-abort", [group = entry.second] { group->communicator.abort(); }));
  }
  for (std::thread& abort : aborts) abort.join();
  thread_.join();
  groups_.clear();
}

void Worker::run() {
  try {
    check(dedicate_thread_to(index_), "cudaSetDevice");
    while (const std::optional<Job> job = next_job()) {
      carry_out(*job);
      pending_jobs_.add();
    }
  } catch (const StopRequested&) {  // NOLINT(bugprone-empty-catch)
  } catch (const Error& error) {
    failure_ = error;
  } catch (const std::exception& error) {
    failure_.emplace(ErrorCode::System, error.what());
  }
  failed_ = failure_.has_value();
  const std::lock_guard lock(mutex_);
  has_parked_ = true;
  wake_.notify_all();
}

std::optional<Worker::Job> Worker::next_job() {
  const auto is_due = [&] { return has_job_ || stopping_; };
  for (const auto start = Clock::now(); !is_due() && Clock::now() - start < kYieldTime;)
    std::this_thread::yield();
  std::unique_lock lock(mutex_, std::defer_lock);
  do {
    if (lock) lock.unlock();
    const bool busy = pending_jobs_.retire();
    for (const auto& [number, group] : groups_) {
      group->communicator.check();
      group->communicator.deregister_released();
    }
    lock.lock();
    wake_.wait_for(lock, busy ? kBusyPeriod : kIdlePeriod, is_due);
  } while (!is_due());
  has_job_ = false;
  return stopping_ ? std::nullopt : std::exchange(job_, std::nullopt);
}

void Worker::pause() const {
  if (stopping_) throw StopRequested{};
  std::this_thread::sleep_for(kYieldTime);
}

void Worker::carry_out(const Job& job) {
  const roundel_job& given = job.given;
  switch (given.kind) {
    case ROUNDEL_JOB_INVITE: {
      roundel_token unique_id;
      Communicator::create_unique_id(unique_id);
      const std::lock_guard lock(mutex_);
      if (unique_id_ != nullptr) *unique_id_ = unique_id;
      return;
    }
    case ROUNDEL_JOB_CONNECT: {
      if (!buffer_) buffer_.reset(fusion_buffer(buffer_bytes_));
      std::shared_ptr<ConnectedGroup> group(
          new ConnectedGroup{{index_, given.rank, given.size, job.unique_id, [this] { pause(); }},
                             given.buffer_bytes,
                             given.reproducible != 0});
      const std::lock_guard lock(mutex_);
      groups_[given.team] = std::move(group);
      return;
    }
    case ROUNDEL_JOB_DISCONNECT: {
      while (pending_jobs_.retire()) {
        for (const auto& [number, group] : groups_) group->communicator.check();
        pause();
      }
      groups_.at(given.team)->communicator.disconnect();
      if (groups_.size() == 1) buffer_.reset();
      const std::lock_guard lock(mutex_);
      groups_.erase(given.team);
      return;
    }
    default:
      EventPool::await(stream_, job.marks);
      event_pool_.recycle(job.marks);
      return run_collective(job);
  }
}

void Worker::run_collective(const Job& job) {
  const roundel_job& given = job.given;
  auto& [communicator, buffer_bytes, reproducible] = *groups_.at(given.team);
  for (const auto& memory : job.registered) communicator.register_memory(memory);
  // Round the size down, so that both halves of the buffer are aligned.
  const std::span buffer(static_cast<std::byte*>(buffer_.get()), buffer_bytes / 1024 * 1024);
  const ActiveGroup group{communicator, stream_, buffer, reproducible, given.registered != 0};
  const Reduction reduction{static_cast<DType>(given.dtype),
                            static_cast<DType>(given.wire_dtype),
                            static_cast<ReduceOp>(given.op),
                            given.members,
                            given.prescale,
                            given.postscale};
  const std::span views(job.views);
  switch (given.kind) {
    case ROUNDEL_JOB_ALLREDUCE:
      if (reduction.op != ReduceOp::Adasum) return allreduce(group, reduction, views.front());
      return adasum(group, reduction, views.front(), job.positions);
    case ROUNDEL_JOB_REDUCESCATTER: return reducescatter(group, reduction, views);
    case ROUNDEL_JOB_SPREAD: return broadcast_allgather(group, views);
    default: return alltoall(group, views.first(group.size()), views.last(group.size()));
  }
}

}  // namespace roundel::nccl
