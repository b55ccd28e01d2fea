#include "handles.hpp"

#include <chrono>

#include <boost/unordered/unordered_flat_map.hpp>

#include "dlpack.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

constexpr std::chrono::milliseconds kSignalCheckPeriod{50};

struct Table {
  boost::unordered_flat_map<std::int64_t, Pending> pending;
  std::int64_t next_handle = 0;
};

// Never destroyed, since that would touch Python objects after the interpreter has ended.
Table& table() {
  static auto& instance = *new Table;
  return instance;
}

// Takes a copy, because other threads may change the table once the GIL is released.
void wait_interruptibly(const Work work) {  // NOLINT(performance-unnecessary-value-param)
  while (true) {
    {
      const nb::gil_scoped_release unlocked;
      if (work.wait_for(kSignalCheckPeriod)) return;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace

std::int64_t add_handle(Pending pending) {
  table().pending.emplace(table().next_handle, std::move(pending));
  return table().next_handle++;
}

bool poll(std::int64_t handle) {
  const auto entry = table().pending.find(handle);
  return entry == table().pending.end() || entry->second.work.poll();
}

nb::object synchronize(std::int64_t handle) {
  auto entry = table().pending.find(handle);
  if (entry != table().pending.end() && !entry->second.work.ended()) {
    wait_interruptibly(entry->second.work);
    entry = table().pending.find(handle);
  }
  if (entry == table().pending.end()) return nb::none();

  Pending pending = std::move(entry->second);
  table().pending.erase(entry);
  const Tensor& output = pending.work.wait();
  nb::object result = pending.result.is_none() ? capsule_of(output) : std::move(pending.result);
  return pending.finish.is_none() ? result : pending.finish(result);
}

}  // namespace roundel::python
