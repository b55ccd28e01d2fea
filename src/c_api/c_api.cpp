#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#include "roundel/roundel.h"
#include "roundel/roundel.hpp"
#include "util/c_status.hpp"
#include "util/c_tensor.hpp"
#include "util/fail.hpp"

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
using detail::guarded;
using detail::last_error;
using detail::refuse;
using detail::to_c;

template <class T>
T& required(T* pointer, const char* argument) {
  if (pointer == nullptr) refuse("the argument '{}' is NULL", argument);
  return *pointer;
}

template <class Enum>
Enum to_enum(std::int64_t value, const char* what) {
  if (!std::in_range<std::underlying_type_t<Enum>>(value)) refuse("{} is not {}", value, what);
  return static_cast<Enum>(value);
}

template <class T>
std::vector<T> to_vector(const T* items, std::int32_t count, const char* argument) {
  if (count < 0) refuse("the length of '{}' is {}, which is negative", argument, count);
  if (count == 0) return {};
  return {&required(items, argument), items + count};
}

Tensor from_c(const roundel_tensor& tensor, const roundel_options& given) {
  return {tensor.data,
          to_enum<DType>(tensor.dtype, "a dtype"),
          to_vector(tensor.shape, tensor.ndim, "shape"),
          {static_cast<DeviceType>(tensor.device_type), tensor.device_index, given.stream,
           given.allocator}};
}

roundel_options read_options(const roundel_options* options) {
  roundel_options result = ROUNDEL_OPTIONS_INIT;
  if (options != nullptr) {
    constexpr std::size_t kSizeInVersion1 = offsetof(roundel_options, allocator);
    if (options->struct_size != sizeof result && options->struct_size != kSizeInVersion1) {
      refuse(
          "options.struct_size is {}, which ABI version {} does not know: start from "
          "ROUNDEL_OPTIONS_INIT, or upgrade the library",
          options->struct_size, ROUNDEL_ABI_VERSION);
    }
    std::memcpy(&result, options, options->struct_size);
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

std::vector<Tensor> from_c(const roundel_tensor* tensors, std::int32_t count, const char* argument,
                           const roundel_options& given) {
  std::vector<Tensor> result;
  for (const roundel_tensor& tensor : to_vector(tensors, count, argument))
    result.push_back(from_c(tensor, given));
  return result;
}

ProcessSet set_of(const roundel_options& given) {
  if (given.rank_count == 0) return {};
  return ProcessSet(to_vector(given.ranks, given.rank_count, "options.ranks"));
}

void convert(const roundel_options& given, AllreduceOptions& options) {
  options = {given.name,
             to_enum<ReduceOp>(given.op, "an op"),
             given.prescale,
             given.postscale,
             to_enum<Compression>(given.compression, "a compression"),
             set_of(given)};
}

void convert(const roundel_options& given, BroadcastOptions& options) {
  options = {given.name, given.root, set_of(given)};
}

void convert(const roundel_options& given, AllgatherOptions& options) {
  options = {given.name, set_of(given)};
}

template <class Options>
using Grouped = Work (Engine::*)(std::vector<Tensor>, std::vector<Tensor>, Options) const;

template <class Options>
roundel_status submit_group(Grouped<Options> start, const roundel_tensor* inputs,
                            const roundel_tensor* outputs, std::int32_t count,
                            const roundel_options* options, roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    Options converted;
    convert(given, converted);
    return (engine.*start)(from_c(inputs, count, "input", given),
                           from_c(outputs, outputs == nullptr ? 0 : count, "output", given),
                           std::move(converted));
  });
}

roundel_status query(std::int32_t* result, int (Engine::*getter)() const noexcept) {
  return guarded([&] { required(result, "rank or size") = (engine().*getter)(); });
}

}  // namespace

int32_t roundel_abi_version(void) { return ROUNDEL_ABI_VERSION; }
const char* roundel_version(void) { return ROUNDEL_VERSION; }
const char* roundel_last_error(void) { return last_error.c_str(); }

roundel_status roundel_init(void) { return roundel_init_among(nullptr, 0, nullptr); }

roundel_status roundel_init_among(const int32_t* ranks, int32_t rank_count,
                                  const int32_t* mpi_comm) {
  return guarded([&] {
    init({to_vector(ranks, rank_count, "ranks"),
          mpi_comm == nullptr ? std::nullopt : std::optional(*mpi_comm)});
  });
}

roundel_status roundel_shutdown(void) {
  return guarded([] { roundel::shutdown(); });
}
int32_t roundel_is_initialized(void) { return is_initialized() ? 1 : 0; }

roundel_status roundel_rank(int32_t* rank) { return query(rank, &Engine::rank); }
roundel_status roundel_size(int32_t* size) { return query(size, &Engine::size); }
roundel_status roundel_local_rank(int32_t* rank) { return query(rank, &Engine::local_rank); }
roundel_status roundel_local_size(int32_t* size) { return query(size, &Engine::local_size); }
roundel_status roundel_cross_rank(int32_t* rank) { return query(rank, &Engine::cross_rank); }
roundel_status roundel_cross_size(int32_t* size) { return query(size, &Engine::cross_size); }

roundel_status roundel_allreduce(const roundel_tensor* input, const roundel_tensor* output,
                                 const roundel_options* options, roundel_work** work) {
  return roundel_grouped_allreduce(input, output, 1, options, work);
}

roundel_status roundel_grouped_allreduce(const roundel_tensor* inputs,
                                         const roundel_tensor* outputs, int32_t count,
                                         const roundel_options* options, roundel_work** work) {
  return submit_group(&Engine::grouped_allreduce, inputs, outputs, count, options, work);
}

roundel_status roundel_broadcast(const roundel_tensor* input, const roundel_tensor* output,
                                 const roundel_options* options, roundel_work** work) {
  return roundel_grouped_broadcast(input, output, 1, options, work);
}

roundel_status roundel_grouped_broadcast(const roundel_tensor* inputs,
                                         const roundel_tensor* outputs, int32_t count,
                                         const roundel_options* options, roundel_work** work) {
  return submit_group(&Engine::grouped_broadcast, inputs, outputs, count, options, work);
}

roundel_status roundel_allgather(const roundel_tensor* input, const roundel_tensor* output,
                                 const roundel_options* options, roundel_work** work) {
  return roundel_grouped_allgather(input, output, 1, options, work);
}

roundel_status roundel_grouped_allgather(const roundel_tensor* inputs,
                                         const roundel_tensor* outputs, int32_t count,
                                         const roundel_options* options, roundel_work** work) {
  return submit_group(&Engine::grouped_allgather, inputs, outputs, count, options, work);
}

roundel_status roundel_reducescatter(const roundel_tensor* input, const roundel_tensor* output,
                                     const roundel_options* options, roundel_work** work) {
  return roundel_grouped_reducescatter(input, output, 1, options, work);
}

roundel_status roundel_grouped_reducescatter(const roundel_tensor* inputs,
                                             const roundel_tensor* outputs, int32_t count,
                                             const roundel_options* options, roundel_work** work) {
  return submit_group(&Engine::grouped_reducescatter, inputs, outputs, count, options, work);
}

roundel_status roundel_alltoall(const roundel_tensor* input, const roundel_tensor* output,
                                const roundel_options* options, roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    const Tensor from = from_c(required(input, "input"), given);
    const AlltoallOptions converted{
        given.name, to_vector(given.splits, given.split_count, "options.splits"), set_of(given)};
    return output == nullptr ? engine.alltoall(from, converted)
                             : engine.alltoall(from, from_c(*output, given), converted);
  });
}

roundel_status roundel_barrier(const roundel_options* options, roundel_work** work) {
  return submit(options, work, [&](const Engine& engine, const roundel_options& given) {
    return engine.barrier({given.name, set_of(given)});
  });
}

roundel_status roundel_join(roundel_work** work) {
  return submit(nullptr, work,
                [](const Engine& engine, const roundel_options&) { return engine.join(); });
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

roundel_status roundel_work_wait_on(roundel_work* work, void* stream, roundel_tensor* output) {
  return guarded([&] {
    const std::span<const Tensor> outputs = required(work, "work").work.wait_on(stream);
    if (output != nullptr) *output = to_c(outputs.empty() ? work->work.wait() : outputs.front());
  });
}

roundel_status roundel_work_output(roundel_work* work, int32_t index, roundel_tensor* output) {
  return guarded([&] {
    const std::span<const Tensor> outputs = required(work, "work").work.wait_all();
    if (index < 0 || index >= std::ssize(outputs))
      refuse("there is no output {} among {}", index, outputs.size());
    required(output, "output") = to_c(outputs[index]);
  });
}

roundel_status roundel_work_received_splits(roundel_work* work, const int64_t** splits,
                                            int32_t* count) {
  return guarded([&] {
    const std::span<const std::int64_t> received = required(work, "work").work.received_splits();
    required(splits, "splits") = received.data();
    required(count, "count") = static_cast<std::int32_t>(received.size());
  });
}

void roundel_work_free(roundel_work* work) { delete work; }

roundel_status roundel_empty(const int64_t* shape, int32_t ndim, int32_t dtype,
                             roundel_tensor* tensor, roundel_buffer** buffer) {
  return guarded([&] {
    roundel_tensor& view = required(tensor, "tensor");
    roundel_buffer*& owner = required(buffer, "buffer");
    owner = new roundel_buffer{
        engine().empty(to_vector(shape, ndim, "shape"), to_enum<DType>(dtype, "a dtype"))};
    view = to_c(owner->tensor);
  });
}

void roundel_buffer_free(roundel_buffer* buffer) { delete buffer; }

roundel_status roundel_start_timeline(const char* path) {
  return guarded([&] { engine().start_timeline(&required(path, "path")); });
}

roundel_status roundel_stop_timeline(void) {
  return guarded([] { engine().stop_timeline(); });
}
