#include "xla/overlap.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "xla/execution_state.hpp"
#include "xla/work.hpp"

namespace roundel::xla {
namespace {

using Addresses = std::vector<void*>;

Addresses addresses_of(const std::vector<roundel_tensor>& tensors) {
  Addresses addresses;
  for (const roundel_tensor& tensor : tensors) {
    const std::span shape(tensor.shape, tensor.ndim);
    if (std::find(shape.begin(), shape.end(), 0) == shape.end()) addresses.push_back(tensor.data);
  }
  return addresses;
}

[[noreturn]] void fail_for_moved_buffers() {
  throw Failure(XLA_FFI_Error_Code_INTERNAL,
                "roundel: XLA has copied gradients while they were being reduced. Reduce them with "
                "allreduce(), and give them to an optimizer that is not distributed");
}

Addresses buffers_of(const Frame& frame) {
  Addresses addresses = addresses_of(frame.outputs());
  if (addresses != addresses_of(frame.inputs())) fail_for_moved_buffers();
  return addresses;
}

/// The operations that a start call has begun and no done call has ended yet, by their buffers.
class StartedWork {
 public:
  void add(const Addresses& buffers, Work work) {
    const std::lock_guard lock(mutex_);
    work_.emplace(buffers, std::move(work));
  }

  std::optional<Work> take(const Addresses& buffers) {
    const std::lock_guard lock(mutex_);
    auto entry = work_.extract(buffers);
    return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<Addresses, Work> work_;
};

// Never destroyed, since a computation may end while the process exits.
StartedWork& started_work() {
  static auto& instance = *new StartedWork;
  return instance;
}

/// XLA reuses a failed computation's buffers in its stream's order, so that stream must wait.
void finish_if_abandoned(const Addresses* buffers) noexcept {
  const std::unique_ptr<const Addresses> owner(buffers);
  try {
    if (const std::optional<Work> work = started_work().take(*buffers)) work->finish();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has an error already
  }
}

bool overlaps(const Frame& frame, const Addresses& buffers) {
  return frame.is_on_gpu() && has_execution_state(frame.call().api) && !buffers.empty();
}

}  // namespace

void start(const Frame& frame) {
  const Addresses buffers = buffers_of(frame);
  if (!overlaps(frame, buffers)) return Work(frame).finish();
  execution_state(frame.call()) =
      std::shared_ptr<const Addresses>(new Addresses(buffers), finish_if_abandoned);
  Work work(frame);
  work.wait_for(plugin::kTimeToEnqueue);
  started_work().add(buffers, std::move(work));
}

void done(const Frame& frame) {
  const Addresses buffers = buffers_of(frame);
  if (!overlaps(frame, buffers)) return;
  const std::optional<Work> work = started_work().take(buffers);
  if (!work) fail_for_moved_buffers();
  work->finish();
}

}  // namespace roundel::xla
