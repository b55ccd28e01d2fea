#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>

#include "core/fail.hpp"
#include "roundel/roundel.h"
#include "roundel/roundel.hpp"

// NOLINTBEGIN(readability-identifier-naming): the C header names these.
struct roundel_work {
  roundel::Work work;
};

struct roundel_buffer {
  roundel::Tensor tensor;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace roundel;
using detail::refuse;

thread_local std::string last_error;

/// No exception may cross into C.
roundel_status guarded(auto&& body) noexcept {
  try {
    body();
    return ROUNDEL_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return static_cast<roundel_status>(error.code());
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
    return ROUNDEL_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = error.what();
    return ROUNDEL_SYSTEM;
  }
}

template <class T>
T& required(T* pointer, const char* argument) {
  if (pointer == nullptr) refuse("the argument '{}' is NULL", argument);
  return *pointer;
}

template <class Enum>
Enum to_enum(std::int32_t value, const char* what) {
  if (!std::in_range<std::underlying_type_t<Enum>>(value)) refuse("{} is not {}", value, what);
  return static_cast<Enum>(value);
}

std::vector<std::int64_t> to_shape(const std::int64_t* shape, std::int32_t ndim) {
  if (ndim < 0) refuse("ndim is {}, which is negative", ndim);
  if (ndim == 0) return {};
  return {&required(shape, "shape"), shape + ndim};
}

Tensor from_c(const roundel_tensor& tensor) {
  return {tensor.data,
          to_enum<DType>(tensor.dtype, "a dtype"),
          to_shape(tensor.shape, tensor.ndim),
          {static_cast<DeviceType>(tensor.device_type), tensor.device_index}};
}

roundel_tensor to_c(const Tensor& tensor) {
  return {tensor.data,
          tensor.shape.data(),
          static_cast<std::int32_t>(tensor.shape.size()),
          static_cast<std::int32_t>(tensor.dtype),
          static_cast<std::int32_t>(tensor.device.type),
          tensor.device.index};
}

roundel_options read_options(const roundel_options* options) {
  roundel_options result = ROUNDEL_OPTIONS_INIT;
  if (options != nullptr) {
    if (options->struct_size != sizeof result) {
      refuse(
          "options.struct_size is {}, which ABI version {} does not know: start from "
          "ROUNDEL_OPTIONS_INIT, or upgrade the library",
          options->struct_size, ROUNDEL_ABI_VERSION);
    }
    result = *options;
  }
  if (result.name == nullptr) result.name = "";
  return result;
}

roundel_status submit(const roundel_options* options, roundel_work** work, auto&& start) {
  return guarded([&] {
    roundel_work*& result = required(work, "work");
    result = new roundel_work{start(engine(), read_options(options))};
  });
}

roundel_status query(std::int32_t* result, int (Engine::*getter)() const noexcept) {
  return guarded([&] { required(result, "rank or size") = (engine().*getter)(); });
}

}  // namespace

int32_t roundel_abi_version(void) { return ROUNDEL_ABI_VERSION; }
const char* roundel_version(void) { return ROUNDEL_VERSION; }
const char* roundel_last_error(void) { return last_error.c_str(); }

roundel_status roundel_init(void) { return guarded(init); }
roundel_status roundel_shutdown(void) { return guarded(roundel::shutdown); }
int32_t roundel_is_initialized(void) { return is_initialized() ? 1 : 0; }

roundel_status roundel_rank(int32_t* rank) { return query(rank, &Engine::rank); }
roundel_status roundel_size(int32_t* size) { return query(size, &Engine::size); }
roundel_status roundel_local_rank(int32_t* rank) { return query(rank, &Engine::local_rank); }
roundel_status roundel_local_size(int32_t* size) { return query(size, &Engine::local_size); }
roundel_status roundel_cross_rank(int32_t* rank) { return query(rank, &Engine::cross_rank); }
roundel_status roundel_cross_size(int32_t* size) { return query(size, &Engine::cross_size); }

roundel_status roundel_allreduce(const roundel_tensor* input, const roundel_tensor* output,
                                 const roundel_options* options, roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    const roundel_tensor& from = required(input, "input");
    return engine.allreduce(
        from_c(from), from_c(output == nullptr ? from : *output),
        {given.name, to_enum<ReduceOp>(given.op, "an op"), given.prescale, given.postscale});
  });
}

roundel_status roundel_broadcast(const roundel_tensor* input, const roundel_tensor* output,
                                 const roundel_options* options, roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    const roundel_tensor& from = required(input, "input");
    return engine.broadcast(from_c(from), from_c(output == nullptr ? from : *output),
                            {given.name, given.root});
  });
}

roundel_status roundel_allgather(const roundel_tensor* input, const roundel_options* options,
                                 roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    return engine.allgather(from_c(required(input, "input")), {given.name});
  });
}

roundel_status roundel_barrier(const roundel_options* options, roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    return engine.barrier({given.name});
  });
}

roundel_status roundel_work_wait_for(roundel_work* work, int64_t nanoseconds, int32_t* ended) {
  return guarded([&] {
    int32_t& result = required(ended, "ended");
    result = required(work, "work").work.wait_for(std::chrono::nanoseconds(nanoseconds)) ? 1 : 0;
  });
}

roundel_status roundel_work_wait(roundel_work* work, roundel_tensor* output) {
  return guarded([&] {
    const Tensor& result = required(work, "work").work.wait();
    if (output != nullptr) *output = to_c(result);
  });
}

void roundel_work_free(roundel_work* work) { delete work; }

roundel_status roundel_empty(const int64_t* shape, int32_t ndim, int32_t dtype,
                             roundel_tensor* tensor, roundel_buffer** buffer) {
  return guarded([&] {
    roundel_tensor& view = required(tensor, "tensor");
    roundel_buffer*& owner = required(buffer, "buffer");
    owner =
        new roundel_buffer{engine().empty(to_shape(shape, ndim), to_enum<DType>(dtype, "a dtype"))};
    view = to_c(owner->tensor);
  });
}

void roundel_buffer_free(roundel_buffer* buffer) { delete buffer; }
