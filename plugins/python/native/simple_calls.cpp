// Collectives on PyTorch's ordinary tensors in host memory. Checking such a tensor in Python would
// take longer than reducing a small one. Each call returns a handle, or kNotSimple if the adapter's
// general path must take it.

#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include <nanobind/stl/string.h>

#include "arguments.hpp"
#include "dlpack.hpp"
#include "handles.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

constexpr std::int64_t kNotSimple = -1;
constexpr std::int64_t kHasEnded = -2;

/// Never released, since that would touch Python objects after the interpreter has ended.
struct TorchApi {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle is_neg;
  nb::handle requires_grad;
} torch;

void take_tensors_of(nb::handle type, nb::handle to_dlpack) {
  torch = {type.inc_ref(), to_dlpack.inc_ref(), PyUnicode_InternFromString("is_neg"),
           PyUnicode_InternFromString("requires_grad")};
  view_tensors_with(nb::getattr(type, "__dlpack_c_exchange_api__", nb::none()));
}

std::optional<Tensor> simple_view(nb::handle tensor) {
  // A subclass may have no memory of its own, and DLPack drops the sign of a negative view.
  if (!tensor.type().is(torch.tensor_type) || tensor.attr(torch.is_neg)().ptr() == Py_True)
    return std::nullopt;
  return view_if_simple(tensor, torch.to_dlpack);
}

nb::object sole_item(nb::handle list) {
  if (!PyList_CheckExact(list.ptr()) || PyList_GET_SIZE(list.ptr()) != 1) return nb::none();
  return nb::borrow(PyList_GET_ITEM(list.ptr(), 0));
}

/// For the collectives of which PyTorch requires only the element counts to match.
std::optional<Tensor> flat_view(nb::handle tensor) {
  std::optional<Tensor> view = simple_view(tensor);
  if (view) view->shape = {static_cast<std::int64_t>(byte_size(*view) / size_of(view->dtype))};
  return view;
}

std::int64_t handle_of(Work work, nb::handle input, nb::handle output) {
  return add_handle(std::move(work), input, output, output, nb::none());
}

/// Keeps the GIL, since releasing it takes longer than a small operation.
bool ends_at_once(const Work& work) { return work.wait_for(std::chrono::nanoseconds(1)); }

/// A call that waits needs no handle if its operation ends at once.
std::int64_t in_place(Work work, nb::handle tensor, bool waits) {
  if (!waits || !ends_at_once(work)) return handle_of(std::move(work), tensor, tensor);
  work.wait();
  return kHasEnded;
}

/// For `roundel.torch`, whose general path lets autograd see the call.
std::optional<Tensor> constant_view(nb::handle tensor) {
  std::optional<Tensor> view = simple_view(tensor);
  if (view && nb::getattr(tensor, torch.requires_grad).ptr() == Py_True) return std::nullopt;
  return view;
}

std::int64_t allreduce_if_simple(nb::handle tensor, Name name, Unchecked<int> op,
                                 Unchecked<double> prescale, Unchecked<double> postscale,
                                 bool waits) {
  std::optional<Tensor> view = constant_view(tensor);
  if (!view) return kNotSimple;
  return in_place(engine().allreduce(std::move(*view), reduction(name, op, prescale, postscale)),
                  tensor, waits);
}

std::int64_t broadcast_if_simple(nb::handle tensor, Name name, Unchecked<int> root, bool waits) {
  std::optional<Tensor> view = constant_view(tensor);
  if (!view) return kNotSimple;
  BroadcastOptions options{to_name(name), argument<int>(root, "root_rank", "a rank")};
  return in_place(engine().broadcast(std::move(*view), std::move(options)), tensor, waits);
}

/// Waits, and returns the output's capsule. None stands for a tensor that is not simple.
template <class Options, Work (Engine::*Start)(Tensor, Options) const>
nb::object gather_if_simple(nb::handle tensor, Name name) {
  std::optional<Tensor> view = constant_view(tensor);
  if (!view) return nb::none();
  Work work = (engine().*Start)(std::move(*view), {to_name(name)});
  if (ends_at_once(work)) return capsule_of(work.wait());
  return synchronize(handle_of(std::move(work), tensor, nb::none()))[0];
}

/// Names and starts the calls of a torch.distributed group, which gives its tensors in lists.
class GroupCalls {
 public:
  GroupCalls(std::string prefix, Members members)
      : prefix_(std::move(prefix)), members_(to_set(members)) {}

  void rename(std::string prefix) { prefix_ = std::move(prefix); }
  std::string next_name() { return prefix_ + std::to_string(count_++); }

  std::int64_t allreduce(nb::handle tensors, int op) {
    const nb::object tensor = sole_item(tensors);
    std::optional<Tensor> view = simple_view(tensor);
    if (!view || op < 0) return kNotSimple;
    return handle_of(engine().allreduce(std::move(*view), next_reduction(op)), tensor, tensor);
  }

  std::int64_t broadcast(nb::handle tensors, int root) {
    const nb::object tensor = sole_item(tensors);
    std::optional<Tensor> view = flat_view(tensor);
    if (!view) return kNotSimple;
    return handle_of(engine().broadcast(std::move(*view), {next_name(), root, members_}), tensor,
                     tensor);
  }

  std::int64_t allgather(nb::handle inputs, nb::handle outputs) {
    Views views(inputs, outputs);
    if (!views) return kNotSimple;
    return views.handle(
        engine().allgather(std::move(*views.from), std::move(*views.to), {next_name(), members_}));
  }

  std::int64_t reducescatter(nb::handle inputs, nb::handle outputs, int op) {
    Views views(inputs, outputs);
    if (!views || op < 0 ||
        views.from->shape[0] != views.to->shape[0] * std::ssize(members_.ranks()))
      return kNotSimple;
    return views.handle(
        engine().reducescatter(std::move(*views.from), std::move(*views.to), next_reduction(op)));
  }

 private:
  struct Views {
    Views(nb::handle inputs, nb::handle outputs)
        : input(sole_item(inputs)), output(sole_item(outputs)) {}

    explicit operator bool() const { return from && to; }
    [[nodiscard]] std::int64_t handle(Work work) const {
      return handle_of(std::move(work), input, output);
    }

    nb::object input;
    nb::object output;
    std::optional<Tensor> from = flat_view(input);
    std::optional<Tensor> to = flat_view(output);
  };

  AllreduceOptions next_reduction(int op) {
    return {.name = next_name(), .op = static_cast<ReduceOp>(op), .process_set = members_};
  }

  std::string prefix_;
  ProcessSet members_;
  std::uint64_t count_ = 0;
};

}  // namespace

void define_simple_calls(nb::module_& module) {
  using namespace nb::literals;
  module.def("take_tensors_of", take_tensors_of, "type"_a, "to_dlpack"_a,
             "Gives the calls below PyTorch's class of tensors.");
  const char* const in_place =
      "Starts it in place among all ranks, and returns its handle: -1 for a tensor that is not "
      "simple, or -2 if the caller `waits` and it has ended.";
  module.def("allreduce_if_simple", allreduce_if_simple, "tensor"_a.none(), "name"_a.none(),
             "op"_a.none(), "prescale"_a.none(), "postscale"_a.none(), "waits"_a, in_place);
  module.def("broadcast_if_simple", broadcast_if_simple, "tensor"_a.none(), "name"_a.none(),
             "root"_a.none(), "waits"_a, in_place);
  const char* const gathers =
      "Runs it among all ranks. Returns a capsule, or None for a tensor that is not simple.";
  module.def("allgather_if_simple", gather_if_simple<AllgatherOptions, &Engine::allgather>,
             "tensor"_a.none(), "name"_a.none(), gathers);
  module.def("alltoall_if_simple", gather_if_simple<AlltoallOptions, &Engine::alltoall>,
             "tensor"_a.none(), "name"_a.none(), gathers);
  // Without nb::arg, calls take nanobind's faster path.
  nb::class_<GroupCalls>(module, "GroupCalls",
                         "Its calls return -1 for a negative op, or a tensor that is not simple.")
      .def(nb::init<std::string, Members>(), "prefix"_a, "members"_a.none())
      .def("rename", &GroupCalls::rename)
      .def("next_name", &GroupCalls::next_name)
      .def("allreduce", &GroupCalls::allreduce)
      .def("broadcast", &GroupCalls::broadcast)
      .def("allgather", &GroupCalls::allgather)
      .def("reducescatter", &GroupCalls::reducescatter);
}

}  // namespace roundel::python
