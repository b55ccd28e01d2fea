#include "handles.hpp"

#include <algorithm>
#include <chrono>
#include <deque>
#include <optional>

#include <boost/unordered/unordered_flat_map.hpp>
#include <nanobind/stl/vector.h>

#include "device_memory.hpp"
#include "dlpack.hpp"
#include "roundel/error.hpp"
#include "without_gil.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kSignalCheckPeriod{50};

struct PendingOp {
  Work work;
  nb::object inputs;
  nb::object outputs;
  nb::object result;
  nb::object finish;
  std::int64_t other_nccl_calls = 0;
};

nb::handle nccl_call_counter;

std::int64_t count_other_nccl_calls(const Work& work) {
  if (!nccl_call_counter || work.device().type != DeviceType::Cuda) return 0;
  return nb::cast<std::int64_t>(nccl_call_counter());
}

struct HandleTable {
  boost::unordered_flat_map<std::int64_t, PendingOp> pending;
  std::int64_t next_handle = 0;
  /// Operations that another stream has waited for, and whose tensors the GPU still uses.
  std::deque<PendingOp> unsettled;
};

// Never destroyed, since that would touch Python objects after the interpreter has ended.
HandleTable& table() {
  static auto& instance = *new HandleTable;
  return instance;
}

void drop_settled() {
  drop_unclaimed_outputs();
  for (auto& unsettled = table().unsettled;
       !unsettled.empty() && unsettled.front().work.settled();) {
    // Move it out first, since freeing a tensor can re-enter this code.
    const PendingOp settled = std::move(unsettled.front());
    unsettled.pop_front();
  }
}

nb::object outputs_of(const Work& work, std::span<const Tensor> tensors) {
  nb::list outputs;
  for (const Tensor& output : tensors) outputs.append(take_output(output));
  if (const auto splits = work.received_splits(); !splits.empty()) {
    outputs.append(std::vector(splits.begin(), splits.end()));
  }
  return outputs;
}

bool wait_without_gil(const Work& work, Clock::duration time) {
  const WithoutGil unlocked;
  return work.wait_for(time);
}

bool wait_until(const Work& work, Clock::time_point end) {
  do {
    if (wait_without_gil(work, std::min<Clock::duration>(kSignalCheckPeriod, end - Clock::now())))
      return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  } while (Clock::now() < end);
  return false;
}

/// The work must have ended.
std::optional<ErrorCode> error_of(const Work& work) {
  try {
    work.wait_all();
    return std::nullopt;
  } catch (const Error& error) {
    return error.code();
  }
}

}  // namespace

void refuse_overlap_with(nb::handle counter) { nccl_call_counter = counter.inc_ref(); }

void wait_interruptibly(const Work& work) {
  while (!wait_without_gil(work, kSignalCheckPeriod)) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

std::int64_t add_handle(Work work, nb::handle inputs, nb::handle outputs, nb::handle result,
                        nb::handle finish) {
  drop_settled();
  const std::int64_t other_nccl_calls = count_other_nccl_calls(work);
  table().pending.emplace(table().next_handle,
                          PendingOp{std::move(work), nb::borrow(inputs), nb::borrow(outputs),
                                    nb::borrow(result), nb::borrow(finish), other_nccl_calls});
  return table().next_handle++;
}

bool poll(std::int64_t handle) {
  const auto entry = table().pending.find(handle);
  return entry == table().pending.end() || entry->second.work.poll();
}

bool has_ended(std::int64_t handle) {
  const auto entry = table().pending.find(handle);
  return entry == table().pending.end() || entry->second.work.ended();
}

bool has_lost_a_rank(std::int64_t handle) {
  const auto entry = table().pending.find(handle);
  return entry != table().pending.end() && entry->second.work.ended() &&
         error_of(entry->second.work) == ErrorCode::Shutdown;
}

bool wait_for(std::int64_t handle, double seconds) {
  constexpr double kLongest = 1e9;  // More would overflow the clock.
  const auto entry = table().pending.find(handle);
  if (entry == table().pending.end() || entry->second.work.ended()) return true;
  const std::chrono::duration<double> time(std::min(seconds, kLongest));
  return wait_until(Work(entry->second.work),
                    Clock::now() + std::chrono::duration_cast<Clock::duration>(time));
}

bool try_synchronize(std::int64_t handle) {
  auto entry = table().pending.find(handle);
  if (entry == table().pending.end() || !entry->second.finish.is_none()) return false;
  const Work work = entry->second.work;
  if (work.device().type != DeviceType::Cpu) return false;
  if (!work.ended() && !wait_without_gil(work, std::chrono::milliseconds(1))) return false;
  if (error_of(work)) return false;
  entry = table().pending.find(handle);
  if (entry == table().pending.end()) return false;
  // Move it out first, since freeing a tensor can re-enter this code.
  const PendingOp ended = std::move(entry->second);
  table().pending.erase(entry);
  return true;
}

nb::object synchronize(std::int64_t handle) {
  auto entry = table().pending.find(handle);
  if (entry != table().pending.end() && !entry->second.work.ended()) {
    // A copy, because other threads may change the table once the GIL is released.
    wait_interruptibly(Work(entry->second.work));
    entry = table().pending.find(handle);
  }
  if (entry == table().pending.end()) return nb::none();

  PendingOp pending = std::move(entry->second);
  table().pending.erase(entry);
  drop_settled();
  void* const stream = current_stream(pending.work.device());
  // Keep the tensors alive if another stream waits: a caching allocator orders the reuse of their
  // memory only on their own stream.
  if (stream != pending.work.device().stream && !pending.work.settled())
    table().unsettled.push_back({pending.work, pending.inputs, pending.outputs, {}, {}});
  const std::span<const Tensor> tensors = pending.work.wait_on(stream);
  // Each rank launches Roundel's NCCL call when it gets the negotiation's result. That may be
  // before the framework's NCCL call on one rank, and after it on another.
  if (count_other_nccl_calls(pending.work) > pending.other_nccl_calls) {
    throw std::runtime_error(
        "a collective of a process group on NCCL ran while one of Roundel's was under way. Ranks "
        "may start the two in different orders, and then hang. Use "
        "init_process_group(\"roundel\"), "
        "or wait for Roundel's collective first");
  }
  nb::object result =
      pending.result.is_none() ? outputs_of(pending.work, tensors) : std::move(pending.result);
  return pending.finish.is_none() ? result : pending.finish(result);
}

}  // namespace roundel::python
