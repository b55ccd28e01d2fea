// Keeps torch.distributed's unfinished Work objects in submission order. All of this needs the GIL.

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include <nanobind/stl/vector.h>

#include "handles.hpp"
#include "parts.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

constexpr std::size_t kFewestSwept = 256;

/// The unfinished Work objects of all queues. This keeps them alive, since PyTorch's C++ code does
/// not hold their Python objects.
struct UnfinishedWorks {
  /// By queue and handle. Handles grow with each operation.
  std::map<std::pair<std::int64_t, std::int64_t>, nb::object> works;
  std::int64_t queue_count = 0;
  std::size_t limit = kFewestSwept;

  /// Drops the Work objects whose operations have ended, since some callers never wait. It does not
  /// poll, since polling would keep a burst of operations from being fused.
  void sweep() {
    std::vector<nb::object> ended;
    for (const auto& [key, work] : works) {
      if (has_ended(key.second)) ended.push_back(work);
    }
    for (const nb::object& work : ended) work.attr("is_completed")();
    limit = std::max(2 * works.size(), kFewestSwept);
  }
};

// Never destroyed, since that would touch Python objects after the interpreter has ended.
UnfinishedWorks& unfinished() {
  static auto& instance = *new UnfinishedWorks;
  return instance;
}

class WorkQueue {
 public:
  void add(std::int64_t handle, nb::object work) {
    if (all_.works.size() >= all_.limit) all_.sweep();
    all_.works.emplace(std::pair(id_, handle), std::move(work));
  }

  // extract() removes the entry before destroying the work, whose destructor may call back here.
  void remove(std::int64_t handle) { all_.works.extract({id_, handle}); }

  [[nodiscard]] nb::object oldest_before(std::int64_t handle) const {
    const auto oldest = all_.works.lower_bound({id_, 0});
    return oldest == all_.works.lower_bound({id_, handle}) ? nb::none() : oldest->second;
  }

  [[nodiscard]] std::vector<std::int64_t> handles_up_to(std::int64_t handle) const {
    std::vector<std::int64_t> handles;
    const auto end = all_.works.upper_bound({id_, handle});
    for (auto entry = all_.works.lower_bound({id_, 0}); entry != end; ++entry)
      handles.push_back(entry->first.second);
    return handles;
  }

  bool try_end(std::int64_t handle) {
    if (!oldest_before(handle).is_none() || !try_synchronize(handle)) return false;
    remove(handle);
    return true;
  }

 private:
  UnfinishedWorks& all_ = unfinished();
  std::int64_t id_ = all_.queue_count++;
};

}  // namespace

void define_work_queue(nb::module_& module) {
  nb::class_<WorkQueue>(module, "WorkQueue", "Works that have not ended, by their handles.")
      .def(nb::init())
      .def("add", &WorkQueue::add)
      .def("remove", &WorkQueue::remove)
      .def("oldest_before", &WorkQueue::oldest_before,
           nb::sig("def oldest_before(self, handle: int, /) -> typing.Any"), "A work, or None.")
      .def("handles_up_to", &WorkQueue::handles_up_to)
      .def("try_end", &WorkQueue::try_end,
           "Ends an operation that no other precedes, if it succeeds soon and needs no Python.");
}

}  // namespace roundel::python
