#include "xla/work.hpp"

#include <algorithm>
#include <span>

namespace roundel::xla {
namespace {

void require_ok(roundel_status status, const std::string& advice = {}) {
  const auto failure = [&](XLA_FFI_Error_Code code) {
    return Failure(code, "roundel: " + (roundel_last_error() + advice));
  };
  switch (status) {
    case ROUNDEL_OK: return;
    case ROUNDEL_INVALID_ARGUMENT:
    case ROUNDEL_DUPLICATE_NAME:
    case ROUNDEL_NOT_INITIALIZED: throw failure(XLA_FFI_Error_Code_INVALID_ARGUMENT);
    case ROUNDEL_MISMATCH: throw failure(XLA_FFI_Error_Code_FAILED_PRECONDITION);
    case ROUNDEL_OUT_OF_MEMORY: throw failure(XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
    default: throw failure(XLA_FFI_Error_Code_UNKNOWN);
  }
}

}  // namespace

Work::Work(const Frame& frame) : request_(plugin::Request::parse(frame.attribute("request"))) {
  const std::vector<roundel_tensor> outputs = frame.outputs();
  roundel_work* work = nullptr;
  require_ok(
      request_.submit(frame.inputs(), outputs, request_.splits, frame.stream(), nullptr, &work));
  work_.reset(work);
  if (request_.kind == plugin::Collective::Alltoall) alltoall_rows_ = outputs.at(0).shape[0];
}

void Work::wait_for(std::chrono::nanoseconds time) const {
  std::int32_t ended = 0;
  roundel_work_wait_for(work_.get(), time.count(), &ended);
}

void Work::finish() const {
  switch (const roundel_status status = roundel_work_wait(work_.get(), nullptr)) {
    case ROUNDEL_MISMATCH: require_ok(status, request_.advice); break;
    case ROUNDEL_INVALID_ARGUMENT: require_ok(status, request_.advice_on_rows); break;
    default: require_ok(status);
  }
  if (request_.kind == plugin::Collective::Alltoall) require_stated_splits();
}

// Checks each split and not only their sum, since the backward pass uses the splits to send the
// gradient back.
void Work::require_stated_splits() const {
  const std::int64_t* first = nullptr;
  std::int32_t members = 0;
  require_ok(roundel_work_received_splits(work_.get(), &first, &members));
  std::vector<std::int64_t> stated = request_.received_splits;
  if (stated.empty()) stated.assign(members, alltoall_rows_ / members);
  const std::span received(first, members);
  if (std::ranges::equal(received, stated)) return;
  std::string list;
  for (const std::int64_t split : received)
    list += (list.empty() ? "" : ", ") + std::to_string(split);
  throw Failure(XLA_FFI_Error_Code_INVALID_ARGUMENT,
                "roundel: alltoall '" + request_.name + "' has received [" + list +
                    "] rows, which is not what it was compiled for" + request_.advice_on_rows);
}

}  // namespace roundel::xla
