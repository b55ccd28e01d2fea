// Starting and stopping the engine.

#include "c_api/lifecycle.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "os/environment.hpp"
#include "parts.hpp"
#include "status/parent_rank.hpp"
#include "status/rank_marker.hpp"
#include "status/run_id.hpp"
#include "transport/mpi/mpi_start.hpp"
#include "util/names.hpp"
#include "without_gil.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

using detail::Rendezvous;

void make_rendezvous(Rendezvous* self, int rank, int size, std::string host,
                     std::function<void(const std::string&)> set,
                     std::function<std::string()> get) {
  new (self) Rendezvous{.rank = rank,
                        .size = size,
                        .host = std::move(host),
                        .shared_address = detail::SharedValue{std::move(set), std::move(get)}};
}

void start(std::vector<int> ranks, std::optional<int> comm,
           const std::optional<Rendezvous>& offered) {
  const WithoutGil unlocked;
  detail::init({std::move(ranks), comm}, offered);
}

std::map<std::string, int> parent_place() {
  detail::find_parent_rank();
  const std::optional<detail::RankPlace> parent = detail::parent_rank();
  if (!parent || parent->processes == 1) return {};
  return {{"rank", parent->rank},
          {"size", parent->size},
          {"local_rank", parent->local_rank},
          {"local_size", parent->local_size},
          {"cross_rank", parent->cross_rank},
          {"cross_size", parent->cross_size}};
}

std::map<std::string, std::string> variables_for_children() {
  return {{detail::kParentRankVariable, detail::variable(detail::kParentRankVariable)}};
}

}  // namespace

void define_lifecycle(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Rendezvous>(module, "Rendezvous", "A rank's place, and a value that all ranks share.")
      .def("__init__", make_rendezvous, "rank"_a, "size"_a, "host"_a, "set"_a, "get"_a);
  module.attr("RUN_ID_PREFIX") = detail::kRunIdPrefix;
  module.attr("MESSAGE_PREFIX") = detail::kMessagePrefix;
  module.def("init", start, "ranks"_a, "comm"_a.none(), "offered"_a.none());
  module.def("shutdown", roundel::shutdown, "reason"_a, nb::call_guard<WithoutGil>());
  module.def("serve_others_at_exit", detail::serve_others_at_exit,
             "Lets the engine outlast the interpreter, and stop only once all ranks have exited.");
  // It keeps the GIL, since no other thread may run once the program has called os._exit().
  module.def("stop_and_exit", detail::stop_and_exit, "status"_a);
  // False during exit, so that finalizers do not use the engine, which outlives the interpreter.
  module.def("is_initialized", [] { return !detail::is_exiting() && is_initialized(); });
  module.def("parent_place", parent_place,
             "The place of the rank of a job of several that has started this process, or empty.");
  module.def("variables_for_children", variables_for_children,
             "What init() has set in the environment.");
  module.def("mpi_for_mpi4py", detail::mpi_for_mpi4py);
  module.def("reconnect_for_mpi4py", detail::reconnect_for_mpi4py);
  module.def("mark_rank_as_preemptible", detail::mark_rank_as_preemptible);
  module.def("outlive_sigterm_with_parent_rank", detail::outlive_sigterm_with_parent_rank,
             "launcher"_a);
}

}  // namespace roundel::python
