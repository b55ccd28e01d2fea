#include "stand_in/machine.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "util/thread.hpp"

namespace stand_in {

Controls& controls() {
  static Controls instance;
  return instance;
}

void reset() {
  const std::lock_guard lock(Machine::get().mutex);
  Machine::get().errors = {};
  Controls& now = controls();
  now.ignores_private_waits = now.ignores_program_waits = false;
  now.broken_gpu = now.unconnected_gpu = -1;
  now.forces_nonblocking = now.lacks_mappings = now.lacks_multicast = false;
  now.queue_length = Controls().queue_length.load();
  now.largest_allocation = Controls().largest_allocation.load();
  now.held_stream = now.captured_stream = nullptr;
  now.moves = now.nccl_calls = now.blocked_calls = now.synchronizations = 0;
  now.nonblocking_communicators = now.registered_calls = 0;
  now.copied_bytes = 0;
}

void free_at_once(void* data) {
  const std::lock_guard lock(Machine::get().mutex);
  Machine::get().free(data);
}

Machine& Machine::get() {
  static auto& instance = *new Machine;
  return instance;
}

Machine::Machine() : takes_host_memory_(std::getenv("STAND_IN_HOST_MEMORY") != nullptr) {
  for (int gpu = 0; gpu < kGpus; ++gpu) create_stream(gpu);
  roundel::detail::start_without_signals("stand-in", [this] { run(); }).detach();
}

Stream& Machine::create_stream(int gpu) {
  Stream& stream = streams_.emplace_back();
  stream.gpu = gpu;
  stream.id = streams_.size();
  return stream;
}

Stream& Machine::stream_of(cudaStream_t handle, int gpu) {
  return handle == nullptr ? streams_[gpu] : *reinterpret_cast<Stream*>(handle);
}

bool Machine::demand(Stream& stream, std::uint64_t steps) {
  if (stream.done >= steps) return true;
  if (stream.wanted >= steps) return false;
  if (std::find(running_.begin(), running_.end(), &stream) == running_.end())
    running_.push_back(&stream);
  stream.wanted = steps;
  demanded_.notify_one();
  return false;
}

void Machine::synchronize(Stream& stream, std::unique_lock<std::mutex>& lock) {
  advanced_.wait(lock, [&, steps = stream.issued()] { return demand(stream, steps); });
}

void Machine::synchronize(int gpu, std::unique_lock<std::mutex>& lock) {
  // Other threads may add streams during a wait.
  for (std::size_t index = 0; index < streams_.size(); ++index) {  // NOLINT(*-loop-convert)
    if (streams_[index].gpu == gpu) synchronize(streams_[index], lock);
  }
}

void Machine::wait_for_room(Stream& stream, std::unique_lock<std::mutex>& lock) {
  const auto has_room = [&] { return stream.steps.size() < controls().queue_length; };
  if (has_room()) return;
  ++controls().blocked_calls;
  advanced_.wait(lock, [&] { return has_room() || demand(stream, stream.done + 1); });
}

bool Machine::step(Stream& stream) {
  if (stream.done == stream.wanted) return false;
  if (errors[stream.gpu] == cudaSuccess) {
    if (controls().held_stream == reinterpret_cast<cudaStream_t>(&stream)) return false;
    if (!stream.steps.front()()) return false;
  }
  stream.steps.pop_front();
  ++stream.done;
  return true;
}

void Machine::run() {
  std::unique_lock lock(mutex);
  for (;;) {
    demanded_.wait(lock, [&] { return !running_.empty(); });
    bool advanced = false;
    // Steps add to the list.
    for (std::size_t index = 0; index < running_.size(); ++index) {  // NOLINT(*-loop-convert)
      while (step(*running_[index])) advanced = true;
    }
    std::erase_if(running_, [](const Stream* stream) { return stream->done == stream->wanted; });
    if (advanced) {
      advanced_.notify_all();
    } else {
      demanded_.wait_for(lock, std::chrono::microseconds(100));
    }
  }
}

void* Machine::allocate(Stream* stream, int gpu, std::size_t bytes) {
  if (bytes > controls().largest_allocation) return nullptr;
  void* data = nullptr;
  if (posix_memalign(&data, 256, bytes) != 0) return nullptr;
  std::memset(data, 0x7b, bytes);
  allocations_[static_cast<std::byte*>(data)] = {gpu, bytes, stream,
                                                 stream == nullptr ? 0 : stream->issued()};
  ++controls().allocations;
  return data;
}

void Machine::free(void* data) {
  const auto allocation = allocations_.find(static_cast<std::byte*>(data));
  if (allocation == allocations_.end()) std::abort();
  std::memset(data, 0x7b, allocation->second.bytes);
  allocations_.erase(allocation);
  std::free(data);
  --controls().allocations;
}

void Machine::add_mapping(void* data, int gpu, std::size_t bytes) {
  allocations_[static_cast<std::byte*>(data)] = {gpu, bytes, nullptr, 0};
  ++controls().allocations;
}

void Machine::remove_mapping(void* data) {
  controls().allocations -= static_cast<int>(allocations_.erase(static_cast<std::byte*>(data)));
}

bool Machine::may_touch(int gpu, const void* data, std::size_t bytes) {
  if (bytes == 0 || takes_host_memory_) return true;
  const auto* first = static_cast<const std::byte*>(data);
  if (auto after = allocations_.upper_bound(first); after != allocations_.begin()) {
    const auto& [start, allocation] = *--after;
    const bool exists = allocation.stream == nullptr || allocation.stream->done >= allocation.steps;
    if (exists && allocation.gpu == gpu && first + bytes <= start + allocation.bytes) return true;
  }
  errors[gpu] = cudaErrorIllegalAddress;
  return false;
}

}  // namespace stand_in

long stand_in_launches() { return stand_in::controls().moves + stand_in::controls().nccl_calls; }

long stand_in_registered_calls() { return stand_in::controls().registered_calls; }

long stand_in_allocations() { return stand_in::controls().allocations; }

long stand_in_copied_bytes() { return static_cast<long>(stand_in::controls().copied_bytes); }
