#include <string>

#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "handles.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

/// The operation owns the values, since it may still be running after Ctrl-C has ended the wait.
template <class Container>
Tensor tensor_of(Container values, DType dtype) {
  const auto owner = std::make_shared<Container>(std::move(values));
  return {owner->data(), dtype, {std::ssize(*owner)}, {}, owner};
}

std::vector<std::int64_t> maxima(std::vector<std::int64_t> values, Name name, Members members) {
  const Work work = engine().allreduce(
      tensor_of(std::move(values), DType::Int64),
      {.name = to_name(name), .op = ReduceOp::Max, .process_set = to_set(members)});
  wait_interruptibly(work);
  const auto* const first = static_cast<std::int64_t*>(work.wait().data);
  return {first, first + work.wait().shape.front()};
}

/// Returns the bytes of each rank that has not joined.
nb::dict exchange(const nb::bytes& mine, Name name, Members members) {
  const std::vector<std::int64_t> label{engine().rank(), static_cast<std::int64_t>(mine.size())};
  const Work work =
      engine().grouped_allgather({tensor_of(label, DType::Int64),
                                  tensor_of(std::string(mine.c_str(), mine.size()), DType::UInt8)},
                                 {}, {to_name(name), to_set(members)});
  wait_interruptibly(work);
  const Tensor& labels = work.wait_all()[0];
  const auto* data = static_cast<const char*>(work.wait_all()[1].data);
  nb::dict by_rank;
  for (std::int64_t index = 0; index < labels.shape.front(); index += 2) {
    const auto* const theirs = static_cast<std::int64_t*>(labels.data) + index;
    by_rank[nb::int_(theirs[0])] = nb::bytes(data, theirs[1]);
    data += theirs[1];
  }
  return by_rank;
}

/// `serve` runs once this rank has joined.
int join(Callback serve) {
  const Work work = engine().join();
  if (!serve.is_none()) serve();
  wait_interruptibly(work);
  return *static_cast<std::int32_t*>(work.wait().data);
}

}  // namespace

void define_agreements(nb::module_& module) {
  using namespace nb::literals;
  module.def("maxima", maxima, "values"_a, "name"_a, "members"_a.none());
  module.def("exchange", exchange, "mine"_a, "name"_a.none(), "members"_a.none(),
             nb::sig("def exchange(mine: bytes, name: str | None, members: Members | None) "
                     "-> dict[int, bytes]"));
  module.def("join", join, "serve"_a.none());
}

}  // namespace roundel::python
