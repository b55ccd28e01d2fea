#include "engine/operation.hpp"

#include <cmath>

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "protocol/describe.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxNameBytes = 4096;

/// Makes the operation, lets `fill` complete it, and puts its name before any refusal.
OperationPtr make(Collective collective, std::string&& name, auto&& fill) {
  if (name.size() > kMaxNameBytes) {
    refuse("the name '{}...' is longer than {} bytes", name.substr(0, 40), kMaxNameBytes);
  }
  if (const std::size_t nul = name.find('\0'); nul != std::string::npos) {
    refuse("a name contains a NUL character, after '{}'", name.substr(0, nul));
  }
  auto operation = std::make_shared<Operation>();
  operation->name = std::move(name);
  operation->signature.collective = collective;
  try {
    fill(*operation);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", describe_operation(collective, operation->name), error.what());
  }
  return operation;
}

std::size_t checked_size(const Tensor& tensor) {
  if (tensor.device.type != DeviceType::Cpu) {
    refuse("the tensor is not in host memory, and this build has no back end for its device");
  }
  const std::size_t bytes = byte_size(tensor);
  if (bytes > 0 && tensor.data == nullptr) refuse("the tensor has elements, but its data is null");
  return bytes;
}

void check_output(const Tensor& input, const Tensor& output) {
  const std::size_t bytes = checked_size(output);
  if (output.dtype != input.dtype || output.shape != input.shape) {
    refuse("the input is {} [{}], but the output is {} [{}]", to_string(input.dtype),
           fmt::join(input.shape, ", "), to_string(output.dtype), fmt::join(output.shape, ", "));
  }
  const auto from = reinterpret_cast<std::uintptr_t>(input.data);
  const auto to = reinterpret_cast<std::uintptr_t>(output.data);
  if (from != to && from < to + bytes && to < from + bytes) {
    refuse("the output overlaps the input without being the same");
  }
}

void take_input(Operation& operation, const Tensor& input) {
  operation.input_bytes = checked_size(input);
  operation.input = input.data;
  operation.signature.reduction.dtype = input.dtype;
  operation.signature.shape.assign(input.shape.begin(), input.shape.end());
}

void take_tensors(Operation& operation, Tensor&& input, Tensor* output) {
  take_input(operation, input);
  if (output == nullptr) {
    operation.output = std::move(input);
    return;
  }
  check_output(input, *output);
  operation.input_owner = std::move(input.owner);
  operation.output = std::move(*output);
}

void check_reduction(const Reduction& reduction) {
  if (to_string(reduction.op) == "unknown") {
    refuse("{} is not an op: use Average, Sum, Min, Max or Product",
           static_cast<int>(reduction.op));
  }
  if (!std::isfinite(reduction.prescale) || !std::isfinite(reduction.postscale)) {
    refuse("prescale {} and postscale {} must both be finite", reduction.prescale,
           reduction.postscale);
  }
  const bool scaled = reduction.prescale != 1.0 || reduction.postscale != 1.0;
  if (reduction.dtype == DType::Bool && (scaled || reduction.op == ReduceOp::Average)) {
    refuse("bool cannot be averaged or scaled: use Sum or Max for 'or', Product or Min for 'and'");
  }
}

}  // namespace

OperationPtr make_allreduce(Tensor&& input, Tensor* output, AllreduceOptions&& options) {
  return make(Collective::Allreduce, std::move(options.name), [&](Operation& operation) {
    operation.signature.reduction = {input.dtype, options.op, options.prescale, options.postscale};
    check_reduction(operation.signature.reduction);
    take_tensors(operation, std::move(input), output);
  });
}

OperationPtr make_broadcast(Tensor&& input, Tensor* output, BroadcastOptions&& options, int size) {
  return make(Collective::Broadcast, std::move(options.name), [&](Operation& operation) {
    if (options.root < 0 || options.root >= size) {
      refuse("root {} is not a rank: this job has ranks 0 to {}", options.root, size - 1);
    }
    operation.signature.root = options.root;
    take_tensors(operation, std::move(input), output);
  });
}

OperationPtr make_allgather(Tensor&& input, AllgatherOptions&& options) {
  return make(Collective::Allgather, std::move(options.name), [&](Operation& operation) {
    if (input.shape.empty()) input.shape.push_back(1);
    take_input(operation, input);
    operation.rows = input.shape.front();
    operation.signature.shape.erase(operation.signature.shape.begin());
    operation.input_owner = std::move(input.owner);
    operation.output = {.dtype = input.dtype, .shape = std::move(input.shape)};
  });
}

OperationPtr make_barrier(BarrierOptions&& options) {
  return make(Collective::Barrier, std::move(options.name),
              [](Operation& operation) { operation.output.shape = {0}; });
}

}  // namespace roundel::detail
