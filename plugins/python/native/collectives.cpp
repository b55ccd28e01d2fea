// `inputs` and `outputs` are each a capsule or a list of them; `outputs` may be None. For `result`
// and `finish`, see add_handle().

#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "dlpack.hpp"
#include "handles.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

AllreduceOptions reduction(nb::handle name, nb::handle op, nb::handle prescale,
                           nb::handle postscale) {
  return {to_name(name),
          ReduceOp{argument<std::uint8_t>(op, "op", "Average, Sum, Adasum, Min, Max or Product")},
          argument<double>(prescale, "prescale_factor", "a number"),
          argument<double>(postscale, "postscale_factor", "a number")};
}

template <auto Start>
std::int64_t reduce(nb::handle inputs, nb::handle outputs, nb::handle name, nb::handle members,
                    nb::handle result, nb::handle finish, nb::handle op, nb::handle prescale,
                    nb::handle postscale, std::uint8_t compression) {
  AllreduceOptions options = reduction(name, op, prescale, postscale);
  options.compression = Compression{compression};
  options.process_set = to_set(members);
  return add_handle((engine().*Start)(views_of(inputs), views_of(outputs), std::move(options)),
                    inputs, outputs, result, finish);
}

/// In place among all ranks, or -1 unless the tensor is_simple(). Asking the framework for that
/// would take longer than the engine does for a small tensor.
std::int64_t allreduce_if_simple(nb::handle capsule, nb::handle name, nb::handle result,
                                 nb::handle op, nb::handle prescale, nb::handle postscale) {
  if (!is_simple(capsule)) return -1;
  const nb::object none = nb::none();
  return add_handle(engine().allreduce(view_of(capsule), reduction(name, op, prescale, postscale)),
                    capsule, none, result, none);
}

std::int64_t broadcast(nb::handle inputs, nb::handle outputs, nb::handle name, nb::handle members,
                       nb::handle result, nb::handle finish, nb::handle root) {
  BroadcastOptions options{to_name(name), argument<int>(root, "root_rank", "a rank"),
                           to_set(members)};
  return add_handle(
      engine().grouped_broadcast(views_of(inputs), views_of(outputs), std::move(options)), inputs,
      outputs, result, finish);
}

std::int64_t allgather(nb::handle inputs, nb::handle outputs, nb::handle name, nb::handle members,
                       nb::handle result, nb::handle finish) {
  return add_handle(engine().grouped_allgather(views_of(inputs), views_of(outputs),
                                               {to_name(name), to_set(members)}),
                    inputs, outputs, result, finish);
}

std::int64_t alltoall(nb::handle inputs, nb::handle outputs, nb::handle name, nb::handle members,
                      nb::handle result, nb::handle finish, nb::handle splits) {
  AlltoallOptions options{to_name(name),
                          argument<std::vector<std::int64_t>>(splits, "splits", "integers"),
                          to_set(members)};
  const Tensor input = views_of(inputs).at(0);
  return add_handle(outputs.is_none()
                        ? engine().alltoall(input, std::move(options))
                        : engine().alltoall(input, views_of(outputs).at(0), std::move(options)),
                    inputs, outputs, result, finish);
}

std::int64_t barrier(nb::handle name, nb::handle members) {
  const nb::object none = nb::none();
  return add_handle(engine().barrier({to_name(name), to_set(members)}), none, none, none, none);
}

void define(nb::module_& module, const char* name, auto function, auto... more) {
  using namespace nb::literals;
  module.def(name, function, "inputs"_a, "outputs"_a.none(), "name"_a.none(), "members"_a.none(),
             "result"_a.none(), "finish"_a.none(), nb::arg(more).none()...);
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
  module.def("allreduce_if_simple", allreduce_if_simple, "capsule"_a, "name"_a.none(), "result"_a,
             "op"_a.none(), "prescale"_a.none(), "postscale"_a.none());
  module.def("barrier", barrier, "name"_a.none(), "members"_a.none());
  module.def("poll", poll);
  module.def("synchronize", synchronize);
}

}  // namespace roundel::python
