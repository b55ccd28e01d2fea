// The state behind the stand-in's calls. One lock guards all of it, and steps run under that.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "stand_in/controls.hpp"

namespace stand_in {

/// Returns false while it is blocked.
using Step = std::function<bool()>;

struct Stream {
  int gpu = 0;
  unsigned long long id = 0;
  bool is_private = false;
  std::deque<Step> steps;
  std::uint64_t done = 0;
  /// The stream runs no further than this step.
  std::uint64_t wanted = 0;

  [[nodiscard]] std::uint64_t issued() const { return done + steps.size(); }
};

class Machine {
 public:
  static Machine& get();

  std::mutex mutex;
  /// Once set, an error stays, and the GPU's streams drop their steps.
  std::array<cudaError_t, kGpus> errors{};

  Stream& create_stream(int gpu);
  /// Null is the GPU's default stream.
  Stream& stream_of(cudaStream_t handle, int gpu);
  /// Returns whether the stream has come that far.
  bool demand(Stream& stream, std::uint64_t steps);
  void synchronize(Stream& stream, std::unique_lock<std::mutex>& lock);
  void synchronize(int gpu, std::unique_lock<std::mutex>& lock);
  /// Blocks while the stream's queue is full.
  void wait_for_room(Stream& stream, std::unique_lock<std::mutex>& lock);

  /// If a stream is given, the memory exists only once that has run what it holds now.
  void* allocate(Stream* stream, int gpu, std::size_t bytes);
  void free(void* data);
  /// Lets the GPU touch memory that the caller has mapped, and stops that again.
  void add_mapping(void* data, int gpu, std::size_t bytes);
  void remove_mapping(void* data);
  /// Fails the GPU unless the bytes lie in one of its allocations.
  bool may_touch(int gpu, const void* data, std::size_t bytes);

 private:
  struct Allocation {
    int gpu;
    std::size_t bytes;
    const Stream* stream;
    std::uint64_t steps;
  };

  Machine();
  [[noreturn]] void run();
  bool step(Stream& stream);

  std::condition_variable demanded_;
  std::condition_variable advanced_;
  /// They are never freed, since events point to them.
  std::deque<Stream> streams_;
  std::vector<Stream*> running_;
  std::map<const std::byte*, Allocation> allocations_;
  /// For frameworks' tensors that pose as the GPU's.
  bool takes_host_memory_;
};

int current_gpu();
/// Adds a step that never blocks its stream. It takes the lock.
cudaError_t enqueue(cudaStream_t handle, std::function<void(int gpu)> work);

}  // namespace stand_in
