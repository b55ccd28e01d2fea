#include "pending_op.hpp"

#include "common/cuda_driver.hpp"

namespace roundel::tensorflow {
namespace {

std::vector<std::int64_t> splits_in(const std::vector<roundel_tensor>& inputs,
                                    const KernelDevice& device) {
  if (inputs.size() != 2 || inputs[1].dtype != ROUNDEL_INT32 || inputs[1].ndim != 1) {
    throw Failure(Code::InvalidArgument, "alltoall: splits must be a vector of integers");
  }
  const auto* const first = static_cast<const std::int32_t*>(inputs[1].data);
  if (!device.is_gpu() || inputs[1].shape[0] == 0) return {first, first + inputs[1].shape[0]};
  std::vector<std::int32_t> splits(inputs[1].shape[0]);
  plugin::cuda::copy_to_host(splits.data(), first, splits.size() * sizeof *first, device.stream);
  return {splits.begin(), splits.end()};
}

/// Returns advice for TensorFlow users on an engine error, or "". Each rank chooses NCCL by itself,
/// so it cannot know whether ranks share a GPU, another rank has none, or TensorFlow will use up
/// the GPU's memory.
const char* advice_on_gpus(const std::string& message) {
  for (const char* sign :
       {"use the same GPU", "serves one GPU", "one kind of device", "CUDA failed in allocating"}) {
    if (message.find(sign) != std::string::npos) {
      return "\nIn TensorFlow, call init() and then tf.config.set_visible_devices before making "
             "any tensor, so that each rank has one GPU, with room for NCCL. Or set "
             "ROUNDEL_TENSORFLOW_STAGING=1 on all ranks, which sends tensors through host memory.";
    }
  }
  return "";
}

}  // namespace

Code code_for(roundel_status status) {
  switch (status) {
    case ROUNDEL_INVALID_ARGUMENT:
    case ROUNDEL_DUPLICATE_NAME: return Code::InvalidArgument;
    case ROUNDEL_MISMATCH:
    case ROUNDEL_NOT_INITIALIZED: return Code::FailedPrecondition;
    case ROUNDEL_OUT_OF_MEMORY: return Code::ResourceExhausted;
    default: return Code::Unknown;
  }
}

void require_ok(roundel_status status, const std::string& advice) {
  if (status == ROUNDEL_OK) return;
  const std::string message = roundel_last_error();
  throw Failure(code_for(status),
                message + (status == ROUNDEL_MISMATCH ? advice : "") + advice_on_gpus(message));
}

PendingOp::PendingOp(Request request, const KernelDevice& device,
                     const std::vector<roundel_tensor>& inputs, std::vector<TensorRef> held,
                     std::vector<TensorRef> outputs)
    : request_(std::move(request)),
      device_(device),
      held_(std::move(held)),
      outputs_(std::move(outputs)),
      count_(static_cast<int>(inputs.size())) {
  std::vector<roundel_tensor> views;
  views.reserve(outputs_.size());
  for (const TensorRef& output : outputs_) views.push_back(output.view(device));
  const auto splits = request_.kind == Collective::Alltoall ? splits_in(inputs, device)
                                                            : std::vector<std::int64_t>{};
  roundel_work* work = nullptr;
  require_ok(request_.submit(inputs, views, splits, device.stream, device.allocator, &work));
  work_.reset(work, roundel_work_free);
}

// A failed step drops the operation without deliver(). Its tensors are then reused in the stream's
// order, so the stream must still wait.
PendingOp::~PendingOp() {
  if (device_.is_gpu()) roundel_work_wait(work_.get(), nullptr);
}

bool PendingOp::ends_within(std::chrono::nanoseconds time) const {
  std::int32_t ended = 0;
  // Ignore any error here: deliver() reports it.
  return roundel_work_wait_for(work_.get(), time.count(), &ended) != ROUNDEL_OK || ended != 0;
}

void PendingOp::deliver(Context* context) const {
  require_ok(roundel_work_wait(work_.get(), nullptr), request_.advice);
  for (int index = 0; index < count_; ++index) {
    if (request_.keeps_shapes()) {
      outputs_[index].make_output(context, index);
    } else if (request_.kind == Collective::Alltoall && index == 1) {
      const std::int64_t* splits = nullptr;
      std::int32_t members = 0;
      require_ok(roundel_work_received_splits(work_.get(), &splits, &members));
      output_int32s(context, index, {splits, splits + members}, device_);
    } else {
      roundel_tensor output{};
      require_ok(roundel_work_output(work_.get(), index, &output));
      TensorRef::sharing(output, work_).make_output(context, index);
    }
  }
}

}  // namespace roundel::tensorflow
