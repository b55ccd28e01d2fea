#include "device_memory.hpp"

#include <atomic>
#include <memory>
#include <mutex>
#include <tuple>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "c_api/lifecycle.hpp"
#include "dlpack.hpp"
#include "parts.hpp"
#include "roundel/roundel.h"
#include "roundel/roundel.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

nb::handle stream_source;
nb::handle output_source;

/// An allocation's handle. It is empty once take_output() has been called.
using OutputHandle = nb::object;

struct UnclaimedOutputs {
  std::mutex mutex;
  std::vector<std::unique_ptr<OutputHandle>> outputs;
};

/// Lets operations skip the lock when there are no unclaimed outputs.
std::atomic<bool> has_unclaimed{false};

// Never destroyed, since that would touch Python objects after the interpreter has ended.
UnclaimedOutputs& unclaimed() {
  static auto& instance = *new UnclaimedOutputs;
  return instance;
}

void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void* allocate(void* /*context*/, roundel_tensor* tensor, std::uint64_t /*bytes*/, void** stream) {
  if (detail::is_exiting()) return nullptr;  // The interpreter may have ended.
  const nb::gil_scoped_acquire locked;
  try {
    const nb::object made =
        output_source(std::vector(tensor->shape, tensor->shape + tensor->ndim),
                      to_string(static_cast<DType>(tensor->dtype)), tensor->device_index);
    if (made.is_none()) return nullptr;
    auto [output, data, its_stream] =
        nb::cast<std::tuple<nb::object, std::uintptr_t, std::uintptr_t>>(made);
    tensor->data = to_pointer(data);
    *stream = to_pointer(its_stream);
    return new OutputHandle(std::move(output));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("allocating the output of a collective");
    return nullptr;
  }
}

void release(void* /*context*/, void* handle) {
  std::unique_ptr<OutputHandle> held(static_cast<OutputHandle*>(handle));
  if (!held->is_valid()) return;
  const std::lock_guard lock(unclaimed().mutex);
  unclaimed().outputs.push_back(std::move(held));
  has_unclaimed = true;
}

constexpr roundel_allocator kAllocator{nullptr, allocate, release};

/// Holds the memory from one step to the next, and lends it to one tensor at a time.
struct RegisteredBuffer {
  Tensor memory;
};

std::optional<RegisteredBuffer> registered_buffer(std::int64_t length, std::string_view dtype,
                                                  int gpu) {
  std::optional<Tensor> memory =
      engine().empty_registered({length}, dtype_named(dtype), {DeviceType::Cuda, gpu});
  return memory ? std::optional(RegisteredBuffer{std::move(*memory)}) : std::nullopt;
}

nb::object lend(const RegisteredBuffer& buffer, std::int64_t length) {
  if (length > buffer.memory.shape.front()) throw std::invalid_argument("the buffer is too short");
  if (buffer.memory.owner.use_count() > 1) return nb::none();
  Tensor start = buffer.memory;
  start.shape = {length};
  return capsule_of(std::move(start));
}

}  // namespace

std::vector<Tensor> views_of(nb::handle capsules) {
  std::vector<Tensor> tensors;
  if (nb::isinstance<nb::list>(capsules)) {
    for (const nb::handle capsule : nb::borrow<nb::list>(capsules))
      tensors.push_back(view_of(capsule));
  } else if (!capsules.is_none()) {
    tensors.push_back(view_of(capsules));
  }
  for (const Tensor* last = nullptr; Tensor& tensor : tensors) {
    if (tensor.device.type != DeviceType::Cuda) continue;
    const bool is_known = last != nullptr && last->device.index == tensor.device.index;
    tensor.device.stream = is_known ? last->device.stream : current_stream(tensor.device);
    tensor.device.allocator = output_source ? &kAllocator : nullptr;
    last = &tensor;
  }
  return tensors;
}

void take_streams_from(nb::handle source) { stream_source = source.inc_ref(); }

void* current_stream(Device device) {
  if (device.type != DeviceType::Cuda || !stream_source) return nullptr;
  const auto address = nb::cast<std::uintptr_t>(stream_source(device.index));
  return to_pointer(address);
}

nb::object take_output(const Tensor& output) {
  if (!output.owner || output.device.allocator != &kAllocator) return capsule_of(output);
  return std::move(*static_cast<OutputHandle*>(output.owner.get()));
}

void drop_unclaimed_outputs() {
  if (!has_unclaimed.load(std::memory_order_relaxed)) return;
  // Declared before the lock, so that it is destroyed after unlocking. Freeing a tensor can
  // re-enter this function.
  std::vector<std::unique_ptr<OutputHandle>> outputs;
  const std::lock_guard lock(unclaimed().mutex);
  outputs.swap(unclaimed().outputs);
  has_unclaimed = false;
}

void define_device_memory(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "take_outputs_from", [](nb::handle source) { output_source = source.inc_ref(); }, "source"_a,
      "`source(shape, dtype, gpu)` returns a new tensor, its address and that of its stream, or "
      "None if the GPU is full. It is called in a new thread.");
  nb::class_<RegisteredBuffer>(module, "RegisteredBuffer", "Memory that NCCL can register.")
      .def("lend", lend, "length"_a,
           "A DLPack capsule of its start, or None while the one lent before is still in use.");
  module.def("registered_buffer", registered_buffer, "length"_a, "dtype"_a, "gpu"_a,
             "None if the GPU, NCCL or the settings give no such memory.");
}

}  // namespace roundel::python
