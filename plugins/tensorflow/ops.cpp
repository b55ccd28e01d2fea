// Defines the ops, which are registered when TensorFlow loads the library. All are stateful, so
// that TensorFlow does not prune, merge or constant-fold them.

#include <algorithm>
#include <array>
#include <cstring>
#include <initializer_list>
#include <string>

#include "op_handle.hpp"
#include "tables.hpp"
#include "waiter.hpp"

namespace roundel::tensorflow {
namespace {

using namespace std::chrono_literals;

/// If the ranks are in step, a small operation ends sooner than another thread could be woken.
constexpr auto kWaitInPlace = 30us;

/// The request is a tensor and not a set of attributes, because eager TensorFlow keeps a kernel for
/// every combination of attributes that it has seen.
///
/// For the gradient of an unnamed operation, the JSON is followed by a NUL and the forward
/// operation's position. The gradient is named after that position, since ranks that use different
/// results compute different gradients.
Request read_request(Context* context, std::optional<std::int64_t>& position) {
  const TensorRef text = TensorRef::to_input(context, 0);
  const std::span<const char> bytes = text.elements<char>();
  const auto json_end = std::find(bytes.begin(), bytes.end(), '\0');
  Request request = Request::parse({bytes.begin(), json_end});
  if (bytes.end() - json_end == 1 + std::int64_t{sizeof *position}) {
    std::memcpy(&position.emplace(), &json_end[1], sizeof *position);
    request.name += " of the unnamed call " +
                    std::to_string(unnamed_since(*position, request.ranks)) + " before the last";
  }
  if (!request.by_node) return request;
  const StringView node = api().node_name(context);
  request.name.assign(node.data, node.size);
  // The iterations of a v1 loop run at once, in any order.
  if (const std::uint64_t frame = api().frame(context); frame != 0) {
    request.name += ", iteration " + std::to_string(api().iteration(context)) + " of loop " +
                    std::to_string(frame);
  }
  return request;
}

template <bool OnGpu, std::int32_t HandleType>
void start(Context* context) {
  const KernelDevice device = OnGpu ? gpu_of(context) : KernelDevice{};
  std::optional<std::int64_t> position;
  Request request = read_request(context, position);
  std::vector<roundel_tensor> inputs;
  std::vector<TensorRef> held;
  std::vector<TensorRef> outputs;
  for (int index = 1; index < api().input_count(context); ++index) {
    bool in_place = false;
    if (request.keeps_shapes()) {
      outputs.push_back(TensorRef::to_output_like(context, index, index, in_place));
    }
    if (!in_place) held.push_back(TensorRef::to_input(context, index));
    inputs.push_back((in_place ? outputs : held).back().view(device));
    if (!request.keeps_shapes()) held.back().make_output(context, index);
  }
  if (request.takes_turns) await_turn(request);
  const auto pending_op = std::make_shared<PendingOp>(std::move(request), device, inputs,
                                                      std::move(held), std::move(outputs));
  make_op_handle(pending_op, position, HandleType).make_output(context, 0);
  if (OnGpu && !pending_op->request().yields)
    std::ignore = pending_op->ends_within(plugin::kTimeToEnqueue);
}

PendingOpPtr claim_started(Context* context, bool on_gpu) {
  PendingOpPtr pending_op = take_pending_op(TensorRef::to_input(context, 1));
  if (pending_op->device().is_gpu() == on_gpu) return pending_op;
  std::ignore = pending_op->ends_within(std::chrono::nanoseconds::max());
  throw Failure(Code::InvalidArgument, "a collective must start and end in one tf.device scope");
}

/// A synchronous kernel, so TensorFlow runs the small ops that use its result on the same thread.
/// After an asynchronous kernel, it sends each of them to its thread pool.
void wait_blocking(Context* context) { claim_started(context, false)->deliver(context); }

template <bool OnGpu>
void wait(void* /*kernel*/, Context* context, Done* done) {
  bool deferred = false;
  guarded(context, [&] {
    const PendingOpPtr pending_op = claim_started(context, OnGpu);
    const bool defer = pending_op->request().yields && !pending_op->ends_within(kWaitInPlace);
    const std::function<void()> kept = defer ? keep(done) : nullptr;
    if (!kept) return pending_op->deliver(context);
    when_ended(pending_op, [=] {
      guarded(context, [&] { pending_op->deliver(context); });
      kept();
    });
    deferred = true;
  });
  if (!deferred) api().run_done(done);
}

void place(Context* context) {
  int index = 0;
  for (const auto query : {roundel_rank, roundel_size, roundel_local_rank, roundel_local_size}) {
    std::int32_t value = 0;
    require_ok(query(&value));
    TensorRef::to_int32s(std::array<std::int64_t, 1>{value}, true).make_output(context, index++);
  }
}

template <void (*Body)(Context*)>
void compute(void* /*kernel*/, Context* context) {
  guarded(context, [&] { Body(context); });
}

using Specifications = std::initializer_list<const char*>;

void define(const char* name, Specifications attributes, Specifications inputs,
            Specifications outputs, auto new_kernel, auto function) {
  OpBuilder* const op = api().new_op(name);
  for (const char* attribute : attributes) api().add_attribute(op, attribute);
  for (const char* input : inputs) api().add_input(op, input);
  for (const char* output : outputs) api().add_output(op, output);
  api().set_stateful(op, true);
  api().set_shape_function(op, api().set_unknown_shapes);
  checked(api().register_op, op);
  checked(api().register_kernel, name, new_kernel(name, "CPU", nullptr, function, nullptr));
}

void add_gpu_kernel(const char* name, auto new_kernel, auto function) {
  KernelBuilder* const kernel = new_kernel(name, "GPU", nullptr, function, nullptr);
  for (const char* argument : {"request", "ticket"}) api().in_host_memory(kernel, argument);
  checked(api().register_kernel, name, kernel);
}

template <std::int32_t HandleType>
void define_collective(const char* start_name, const char* wait_name) {
  const char* const handle = HandleType == ROUNDEL_INT64 ? "ticket: int64" : "ticket: int32";
  // `buffers`, and the request that Wait takes, exist only to link Wait to Start for gradients.
  define(start_name, {"T: list(type) >= 0"}, {"request: uint8", "tensors: T"},
         {handle, "buffers: T"}, api().new_kernel, compute<start<false, HandleType>>);
  define(wait_name, {"T: list(type) >= 0"}, {"request: uint8", handle, "buffers: T"},
         {"results: T"}, api().new_async_kernel, wait<false>);
}

std::string define_ops() noexcept {
  try {
    define_collective<ROUNDEL_INT64>("RoundelStart", "RoundelWait");
    define("RoundelWaitBlocking", {"T: list(type) >= 0"},
           {"request: uint8", "ticket: int64", "buffers: T"}, {"results: T"}, api().new_kernel,
           compute<wait_blocking>);
    // TensorFlow prefers an op's GPU kernel, so GPUs get a separate op pair. Its handle is int32,
    // which stays on the host. Eager mode would copy an int64 to the GPU and drop the original.
    define_collective<ROUNDEL_INT32>("RoundelStartOnDevice", "RoundelWaitOnDevice");
    if (has_gpu_streams()) {
      add_gpu_kernel("RoundelStartOnDevice", api().new_kernel, compute<start<true, ROUNDEL_INT32>>);
      add_gpu_kernel("RoundelWaitOnDevice", api().new_async_kernel, wait<true>);
    }
    define("RoundelPlace", {}, {},
           {"rank: int32", "size: int32", "local_rank: int32", "local_size: int32"},
           api().new_kernel, compute<place>);
    define("RoundelSparse", {"T: list(type) >= 0", "U: list(type) >= 0"},
           {"request: uint8", "inputs: T"}, {"outputs: U"}, api().new_kernel,
           compute<act_on_tables>);
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

const std::string kProblem = define_ops();

}  // namespace

/// Returns why the ops could not be defined, or an empty string.
extern "C" ROUNDEL_API const char* roundel_tensorflow_problem() { return kProblem.c_str(); }

}  // namespace roundel::tensorflow
