// `inputs` and `outputs` are each a capsule or a list of them; `outputs` may be None. For `result`
// and `finish`, see add_handle().

#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "device_memory.hpp"
#include "dlpack.hpp"
#include "handles.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

template <auto Start>
std::int64_t reduce(nb::handle inputs, nb::handle outputs, Name name, Members members,
                    nb::handle result, Callback finish, Unchecked<int> op,
                    Unchecked<double> prescale, Unchecked<double> postscale,
                    std::uint8_t compression) {
  AllreduceOptions options = reduction(name, op, prescale, postscale);
  options.compression = Compression{compression};
  options.process_set = to_set(members);
  return add_handle((engine().*Start)(views_of(inputs), views_of(outputs), std::move(options)),
                    inputs, outputs, result, finish);
}

std::int64_t broadcast(nb::handle inputs, nb::handle outputs, Name name, Members members,
                       nb::handle result, Callback finish, Unchecked<int> root) {
  BroadcastOptions options{to_name(name), argument<int>(root, "root_rank", "a rank"),
                           to_set(members)};
  return add_handle(
      engine().grouped_broadcast(views_of(inputs), views_of(outputs), std::move(options)), inputs,
      outputs, result, finish);
}

std::int64_t allgather(nb::handle inputs, nb::handle outputs, Name name, Members members,
                       nb::handle result, Callback finish) {
  return add_handle(engine().grouped_allgather(views_of(inputs), views_of(outputs),
                                               {to_name(name), to_set(members)}),
                    inputs, outputs, result, finish);
}

std::int64_t alltoall(nb::handle inputs, nb::handle outputs, Name name, Members members,
                      nb::handle result, Callback finish,
                      Unchecked<std::vector<std::int64_t>> splits) {
  AlltoallOptions options{to_name(name),
                          argument<std::vector<std::int64_t>>(splits, "splits", "integers"),
                          to_set(members)};
  const Tensor input = views_of(inputs).at(0);
  return add_handle(outputs.is_none()
                        ? engine().alltoall(input, std::move(options))
                        : engine().alltoall(input, views_of(outputs).at(0), std::move(options)),
                    inputs, outputs, result, finish);
}

std::int64_t barrier(Name name, Members members) {
  const nb::object none = nb::none();
  return add_handle(engine().barrier({to_name(name), to_set(members)}), none, none, none, none);
}

void define(nb::module_& module, const char* name, auto function, auto... more) {
  using namespace nb::literals;
  module.def(name, function, "inputs"_a, "outputs"_a.none(), "name"_a.none(), "members"_a.none(),
             "result"_a.none(), "finish"_a.none(), nb::arg(more).none()...,
             "Starts the collective on DLPack capsules, and returns a handle for `synchronize`.");
}

}  // namespace

void define_collectives(nb::module_& module) {
  using namespace nb::literals;
  define(module, "allreduce", reduce<&Engine::grouped_allreduce>, "op", "prescale", "postscale",
         "compression");
  define(module, "reducescatter", reduce<&Engine::grouped_reducescatter>, "op", "prescale",
         "postscale", "compression");
  define(module, "broadcast", broadcast, "root");
  define(module, "allgather", allgather);
  define(module, "alltoall", alltoall, "splits");
  module.def("barrier", barrier, "name"_a.none(), "members"_a.none());
  // Without nb::arg, calls take nanobind's faster path.
  module.def("poll", poll, nb::sig("def poll(handle: int, /) -> bool"),
             "Whether the operation has ended. True for an unknown handle.");
  module.def("has_lost_a_rank", has_lost_a_rank,
             "Whether the operation has failed because a rank has exited or shut down.");
  module.def("wait_for", wait_for, nb::sig("def wait_for(handle: int, seconds: float, /) -> bool"),
             "Whether the operation has ended within that time.");
  module.def("synchronize", synchronize, nb::sig("def synchronize(handle: int, /) -> typing.Any"),
             "Waits for the operation, and returns `finish(result)`. None for an unknown handle.");
}

}  // namespace roundel::python
