#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "nccl/collectives/collectives.hpp"
#include "nccl/pending_jobs.hpp"
#include "roundel/error.hpp"

namespace roundel::nccl {

/// The thread that enqueues a GPU's jobs, and makes all of its NCCL calls.
///
/// A launch blocks while the stream's queue is full, and NCCL's first calls wait for the other
/// ranks. Neither may stop the engine.
class Worker {
 public:
  Worker(int index, cudaStream_t stream, std::size_t buffer_bytes, EventPool& event_pool,
         PendingJobs& pending_jobs, RegisteredAllocations& registered);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  void start(const roundel_job& job);
  /// Throws the error of a failed job or group, if there is one.
  void check_health() const;
  /// After this, the worker writes to none of the engine's memory.
  void forget_job();
  /// Ends the thread, and aborts the groups that are left. NCCL's kernels then end unfinished.
  void stop();

 private:
  struct Job {
    roundel_job given;
    std::vector<roundel_mark*> marks;
    std::vector<FusedView> views{};
    std::vector<std::shared_ptr<RegisteredMemory>> registered{};
    std::vector<int> positions{};
    roundel_token unique_id{};
  };
  struct StopRequested {};
  struct ConnectedGroup {
    Communicator communicator;
    std::size_t buffer_bytes;
    bool reproducible;
  };

  using Groups = std::map<int, std::shared_ptr<ConnectedGroup>>;

  /// The tensors at the addresses that NCCL knows. Adds their memory to the job.
  std::vector<roundel_piece> registered_pieces(const roundel_parcel& fused, Job& job);
  void run();
  std::optional<Job> next_job();
  void carry_out(const Job& job);
  void run_collective(const Job& job);
  void pause() const;

  int index_;
  cudaStream_t stream_;
  std::size_t buffer_bytes_;
  /// The fusion buffer. It is freed with the last group, since a handle or a tensor may keep the
  /// GPU open much longer.
  std::unique_ptr<void, decltype(&cudaFree)> buffer_;
  EventPool& event_pool_;
  PendingJobs& pending_jobs_;
  RegisteredAllocations& registered_;

  std::mutex mutex_;
  std::condition_variable wake_;
  /// Only the worker thread changes this, so the worker may read it without the lock.
  Groups groups_;
  bool has_parked_ = false;
  std::optional<Job> job_;
  roundel_token* unique_id_ = nullptr;
  std::atomic<bool> has_job_{false};
  std::atomic<bool> stopping_{false};
  /// Written before `failed_` is set. Other threads may read it once they see that flag.
  std::optional<Error> failure_;
  std::atomic<bool> failed_{false};
  std::thread thread_;
};

}  // namespace roundel::nccl
