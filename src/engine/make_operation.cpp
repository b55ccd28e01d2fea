#include "engine/make_operation.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "engine/tensor_checks.hpp"
#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "util/fail.hpp"
#include "util/heap.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxNameBytes = 4096;

void take_device(Operation& operation, const OpArguments& arguments) {
  if (arguments.inputs.empty()) return;
  const Device device = common_device(arguments.inputs, arguments.outputs);
  if (device.type == DeviceType::Cpu) return;
  operation.signature.action.device = device.type;
  operation.dependency =
      std::make_unique<StreamDependency>(arguments.lazy_context.open(device), device);
}

/// Creates the operation and lets `fill` complete it. Any error is prefixed with the operation's
/// name.
OperationPtr make(Collective collective, const OpArguments& arguments, auto& options, auto&& fill) {
  std::string& name = options.name;
  if (name.size() > kMaxNameBytes) {
    refuse("the name '{}...' is longer than {} bytes", name.substr(0, 40), kMaxNameBytes);
  }
  if (const std::size_t mark = name.find(kKeyMark); mark != std::string::npos) {
    refuse("a name contains a NUL character, after '{}'", name.substr(0, mark));
  }
  auto operation = std::make_shared<Operation>();
  operation->key = std::move(name);
  operation->signature.action.collective = collective;
  try {
    operation->members = Members::of(options.process_set, arguments.rank, arguments.job_size);
    if (!arguments.outputs.empty() && arguments.outputs.size() != arguments.inputs.size()) {
      refuse("there are {} inputs but {} outputs", arguments.inputs.size(),
             arguments.outputs.size());
    }
    take_device(*operation, arguments);
    fill(*operation);
    if (operation->outputs.size() > 1) require_apart(*operation);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", describe_operation(collective, operation->key), error.what());
  }
  return operation;
}

/// Calls `take(input, output or null)` for each tensor, which adds the operation's output.
void take_tensors(Operation& operation, const OpArguments& arguments, auto&& take) {
  for (std::size_t index = 0; index < arguments.inputs.size(); ++index) {
    Tensor& input = arguments.inputs[index];
    try {
      operation.inputs.push_back({static_cast<std::byte*>(input.data), checked_size(input)});
      TensorType& type = operation.signature.tensors.emplace_back();
      type.dtype = input.dtype;
      type.shape.assign(input.shape.begin(), input.shape.end());
      take(input, arguments.outputs.empty() ? nullptr : &arguments.outputs[index]);
      // If the input was moved into the output, its owner moved with it and is null here.
      operation.inputs.back().owner = std::move(input.owner);
    } catch (const Error& error) {
      if (arguments.inputs.size() == 1) throw;
      fail(error.code(), "tensor {}: {}", index, error.what());
    }
  }
}

/// The input that take_tensors() has added last.
Bytes last_input(const Operation& operation) {
  return {operation.inputs.back().data, operation.inputs.back().bytes};
}

void take_like_input(Operation& operation, Tensor& input, Tensor* output) {
  if (output != nullptr)
    require_apart_or_at(last_input(operation), require_type(*output, input.dtype, input.shape), 0);
  operation.outputs.push_back(std::move(output == nullptr ? input : *output));
}

/// For an output whose number of rows the other ranks decide. Returns the caller's memory, if any.
Bytes take_rows(Operation& operation, Tensor& input, Tensor* output) {
  auto& row = operation.signature.tensors.back().shape;
  if (!row.empty()) row.erase(row.begin());
  // The signature has its own copy of the shape, so reuse the input's vector for the output.
  std::vector<std::int64_t> shape = std::move(input.shape);
  if (shape.empty()) shape.resize(1);
  shape[0] = output == nullptr || output->shape.empty() ? 0 : output->shape[0];
  operation.allocates_outputs = output == nullptr;
  const Bytes memory = output == nullptr ? Bytes() : require_type(*output, input.dtype, shape);
  operation.outputs.push_back(output == nullptr
                                  ? Tensor{nullptr, input.dtype, std::move(shape), input.device}
                                  : std::move(*output));
  return memory;
}

void take_arithmetic(Operation& operation, const AllreduceOptions& options) {
  if (to_string(options.op) == "unknown") {
    refuse("{} is not an op: use Average, Sum, Adasum, Min, Max or Product",
           static_cast<int>(options.op));
  }
  if (to_string(options.compression) == "unknown") {
    refuse("{} is not a compression", static_cast<int>(options.compression));
  }
  if (!std::isfinite(options.prescale) || !std::isfinite(options.postscale)) {
    refuse("prescale {} and postscale {} must both be finite", options.prescale, options.postscale);
  }
  Action& action = operation.signature.action;
  action = {action.collective, options.op,        options.compression, 0,
            options.prescale,  options.postscale, action.device};
}

void require_reducible(DType dtype, const Action& action) {
  const bool scaled = action.prescale != 1.0 || action.postscale != 1.0;
  if (dtype == DType::Bool && (scaled || action.op == ReduceOp::Average)) {
    refuse("bool cannot be averaged or scaled: use Sum or Max for 'or', Product or Min for 'and'");
  }
  if (action.op == ReduceOp::Adasum && dtype < DType::Float16) {
    refuse("Adasum needs floating-point numbers, not {}", to_string(dtype));
  }
  if (dtype >= DType::Complex64 && action.op > ReduceOp::Adasum) {
    refuse("{} is not defined here for {}: use Average, Sum or Adasum", to_string(action.op),
           to_string(dtype));
  }
}

std::size_t member_count(const Operation& operation, const OpArguments& arguments) {
  return operation.members ? operation.members->ranks.size() : arguments.job_size;
}

std::size_t position_of(const Operation& operation, int rank) {
  if (!operation.members) return rank;
  const std::vector<int>& ranks = operation.members->ranks;
  return std::find(ranks.begin(), ranks.end(), rank) - ranks.begin();
}

void take_splits(Operation& operation, const std::vector<std::int64_t>& splits, std::int64_t rows,
                 std::size_t members) {
  const auto count = static_cast<std::int64_t>(members);
  if (splits.empty()) {
    if (rows % count != 0) refuse("{} rows do not divide among {} ranks: give splits", rows, count);
    return operation.rows.assign(members, rows / count);
  }
  if (splits.size() != members) refuse("there are {} splits for {} ranks", splits.size(), members);
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    if (split < 0) refuse("splits [{}] hold a negative number", fmt::join(splits, ", "));
    left = left < 0 ? left : left - split;
  }
  if (left != 0)
    refuse("splits [{}] do not add up to the tensor's {} rows", fmt::join(splits, ", "), rows);
  operation.rows.assign(splits.begin(), splits.end());
}

}  // namespace

Range share_of_rows(std::int64_t rows, std::size_t position, std::size_t members) {
  const auto start_of = [&](std::size_t at) {
    return rows / members * at + std::min(at, rows % members);
  };
  return {start_of(position), start_of(position + 1)};
}

OperationPtr make_allreduce(const OpArguments& arguments, AllreduceOptions&& options) {
  return make(Collective::Allreduce, arguments, options, [&](Operation& operation) {
    take_arithmetic(operation, options);
    take_tensors(operation, arguments, [&](Tensor& input, Tensor* output) {
      require_reducible(input.dtype, operation.action());
      take_like_input(operation, input, output);
    });
  });
}

OperationPtr make_reducescatter(const OpArguments& arguments, ReducescatterOptions&& options) {
  return make(Collective::Reducescatter, arguments, options, [&](Operation& operation) {
    take_arithmetic(operation, options);
    if (options.op == ReduceOp::Adasum) refuse("Adasum works only in an allreduce");
    take_tensors(operation, arguments, [&](const Tensor& input, Tensor* output) {
      require_reducible(input.dtype, operation.action());
      if (input.shape.empty()) refuse("a scalar has no rows to share out");
      const Range share = share_of_rows(input.shape[0], position_of(operation, arguments.rank),
                                        member_count(operation, arguments));
      std::vector<std::int64_t> shape = input.shape;
      shape[0] = static_cast<std::int64_t>(share.size());
      if (output == nullptr) {
        operation.outputs.push_back(operation.allocate(input.dtype, std::move(shape)));
        return;
      }
      const Bytes whole = last_input(operation);
      const std::size_t row_bytes = whole.size() / std::max<std::int64_t>(input.shape[0], 1);
      require_apart_or_at(whole, require_type(*output, input.dtype, shape),
                          share.begin * row_bytes);
      operation.outputs.push_back(std::move(*output));
    });
  });
}

OperationPtr make_broadcast(const OpArguments& arguments, BroadcastOptions&& options) {
  return make(Collective::Broadcast, arguments, options, [&](Operation& operation) {
    if (options.root < 0 || options.root >= arguments.job_size) {
      refuse("root {} is not a rank: this job has ranks 0 to {}", options.root,
             arguments.job_size - 1);
    }
    if (position_of(operation, options.root) == member_count(operation, arguments)) {
      refuse("root {} is not in its process set, which holds {}", options.root,
             describe_ranks(operation.members->ranks));
    }
    operation.signature.action.root = options.root;
    take_tensors(operation, arguments,
                 [&](Tensor& input, Tensor* output) { take_like_input(operation, input, output); });
  });
}

OperationPtr make_allgather(const OpArguments& arguments, AllgatherOptions&& options) {
  return make(Collective::Allgather, arguments, options, [&](Operation& operation) {
    take_tensors(operation, arguments, [&](Tensor& input, Tensor* output) {
      operation.rows.push_back(input.shape.empty() ? 1 : input.shape[0]);
      take_rows(operation, input, output);
    });
  });
}

OperationPtr make_alltoall(const OpArguments& arguments, AlltoallOptions&& options) {
  return make(Collective::Alltoall, arguments, options, [&](Operation& operation) {
    take_tensors(operation, arguments, [&](Tensor& input, Tensor* output) {
      if (input.shape.empty()) refuse("a scalar has no rows to share out");
      take_splits(operation, options.splits, input.shape[0], member_count(operation, arguments));
      if (overlap(last_input(operation), take_rows(operation, input, output)))
        refuse("the output overlaps the input");
    });
  });
}

OperationPtr make_barrier(const OpArguments& arguments, BarrierOptions&& options) {
  return make(Collective::Barrier, arguments, options, [](Operation&) {});
}

OperationPtr make_join() {
  auto operation = std::make_shared<Operation>();
  operation->key = kJoinKey;
  operation->signature.action.collective = Collective::Join;
  operation->outputs.push_back(tensor_on_heap(DType::Int32, {}));
  return operation;
}

OperationPtr make_exit() {
  OperationPtr operation = make_join();
  operation->signature.action.collective = Collective::Exit;
  return operation;
}

}  // namespace roundel::detail
