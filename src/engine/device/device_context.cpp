#include "engine/device/device_context.hpp"

#include "engine/device/allocator.hpp"
#include "engine/device/plugin.hpp"
#include "util/fail.hpp"

namespace roundel::detail {

DeviceContext::DeviceContext(const Config& config, int index)
    : plugin_(load_plugin(config.cuda_plugin)), index_(index) {
  check(plugin_.open(index, config.device_buffer, &handle_, &identity_));
}

DeviceContext::~DeviceContext() {
  if (!process_.forked()) plugin_.close(handle_);
}

void DeviceContext::check(roundel_status status) const {
  if (status != ROUNDEL_OK) throw Error(static_cast<ErrorCode>(status), plugin_.last_error());
}

std::shared_ptr<void> DeviceContext::allocate_registered(std::size_t bytes) {
  if (plugin_.allocate_registered == nullptr) fail(ErrorCode::System, "the plugin has none");
  void* data = nullptr;
  check(plugin_.allocate_registered(handle_, bytes, &data));
  {
    const std::lock_guard lock(registered_mutex_);
    registered_.insert(data);
  }
  return {data, [self = shared_from_this()](void* start) {
            if (self->process_.forked()) return;
            {
              const std::lock_guard lock(self->registered_mutex_);
              self->registered_.erase(start);
            }
            self->plugin_.release_registered(self->handle_, start);
          }};
}

bool DeviceContext::is_registered(const void* data) const {
  const std::lock_guard lock(registered_mutex_);
  return registered_.contains(data);
}

void DeviceContext::prepare_thread() const {
  if (plugin_.prepare_thread != nullptr) plugin_.prepare_thread(handle_);
}

std::uint64_t DeviceContext::start(const roundel_job& job) {
  check(plugin_.start(handle_, &job));
  return ++started_;
}

DeviceContext::Counts DeviceContext::poll() {
  Counts counts;
  check(plugin_.poll(handle_, &counts.enqueued, &counts.finished));
  finished_ = counts.finished;
  return counts;
}

void DeviceContext::abort() {
  if (aborted_) return;
  plugin_.abort(handle_);
  aborted_ = true;
}

std::shared_ptr<DeviceContext> LazyDeviceContext::open(Device device) {
  if (get() == nullptr) {
    const std::lock_guard lock(mutex_);
    if (!device_context_) {
      device_context_ = std::make_shared<DeviceContext>(config_, device.index);
      opened_.store(device_context_.get(), std::memory_order_release);
      if (on_open_ != nullptr) on_open_();
    }
  }
  if (device.index != device_context_->index()) {
    refuse(
        "the tensor is on GPU {}, but this rank has used GPU {}, and a rank serves one GPU: "
        "choose it by the local rank before making any tensor, or move the tensor there",
        device.index, device_context_->index());
  }
  return device_context_;
}

StreamDependency::StreamDependency(std::shared_ptr<DeviceContext> device_context, Device device)
    : device_context_(std::move(device_context)), device_(device) {
  run_after(device.stream);
}

void StreamDependency::run_after(void* stream) {
  roundel_mark* mark = nullptr;
  device_context_->check(device_context_->plugin_.mark(device_context_->handle_, stream, &mark));
  marks_.push_back(mark);
}

StreamDependency::~StreamDependency() {
  if (marks_.empty() || device_context_->process_.forked()) return;
  for (roundel_mark* mark : marks_)
    device_context_->plugin_.drop_mark(device_context_->handle_, mark);
}

Tensor StreamDependency::adopt(Tensor allocated) {
  run_after(std::exchange(allocated.device, device_).stream);
  return allocated;
}

Tensor StreamDependency::allocate(DType dtype, std::vector<std::int64_t> shape) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape), .device = device_};
  if (device_.allocator != nullptr) return adopt(allocate_from_caller(std::move(tensor)));
  if (byte_size(tensor) == 0) return tensor;
  if (!consumer_) consumer_ = std::make_shared<Consumer>();
  device_context_->check(
      device_context_->plugin_.allocate(device_context_->handle_, byte_size(tensor), &tensor.data));
  tensor.owner = {
      tensor.data, [device_context = device_context_, consumer = consumer_](void* data) {
        if (device_context->process_.forked()) return;
        const std::lock_guard lock(consumer->mutex);
        device_context->plugin_.release(device_context->handle_, data,
                                        consumer->stream ? &*consumer->stream : nullptr);
      }};
  return tensor;
}

void StreamDependency::make_wait(void* stream) const {
  if (device_context_->finished_ < jobs_) {
    if (device_context_->aborted_) {
      fail(ErrorCode::Shutdown, "the engine failed before the device had finished the operation");
    }
    device_context_->check(
        device_context_->plugin_.follow(device_context_->handle_, stream, jobs_));
  }
  // If the operation started no job, nothing has made the stream wait for the allocation.
  if (!consumer_ || jobs_ == 0) return;
  const std::lock_guard lock(consumer_->mutex);
  consumer_->stream = stream;
}

}  // namespace roundel::detail
