#include "engine/device/device_context.hpp"

#include "engine/device/plugin.hpp"
#include "util/fail.hpp"

namespace roundel::detail {

Card::Card(const Config& config, int index)
    : plugin_(load_plugin(config.cuda_plugin)), index_(index) {
  check(plugin_.open(index, config.device_buffer, &handle_, &identity_));
}

Card::~Card() {
  if (!process_.forked()) plugin_.close(handle_);
}

void Card::check(roundel_status status) const {
  if (status != ROUNDEL_OK) throw Error(static_cast<ErrorCode>(status), plugin_.last_error());
}

std::uint64_t Card::start(const roundel_job& job) {
  check(plugin_.start(handle_, &job));
  return ++started_;
}

Card::Counts Card::poll() {
  Counts counts;
  check(plugin_.poll(handle_, &counts.enqueued, &counts.finished));
  finished_ = counts.finished;
  return counts;
}

void Card::abort() {
  if (aborted_) return;
  plugin_.abort(handle_);
  aborted_ = true;
}

std::shared_ptr<Card> CardSlot::open(Device device) {
  if (get() == nullptr) {
    const std::lock_guard lock(mutex_);
    if (!card_) {
      card_ = std::make_shared<Card>(config_, device.index);
      opened_.store(card_.get(), std::memory_order_release);
      if (on_open_ != nullptr) on_open_();
    }
  }
  if (device.index != card_->index()) {
    refuse(
        "the tensor is on card {}, but this rank has used card {}, and a rank serves one card: "
        "choose it by the local rank before making any tensor, or move the tensor there",
        device.index, card_->index());
  }
  return card_;
}

Ticket::Ticket(std::shared_ptr<Card> card, Device device)
    : card_(std::move(card)), device_(device) {
  card_->check(card_->plugin_.mark(card_->handle_, device.stream, &mark_));
}

Ticket::~Ticket() {
  if (mark_ != nullptr && !card_->process_.forked())
    card_->plugin_.drop_mark(card_->handle_, mark_);
}

Tensor Ticket::allocate(DType dtype, std::vector<std::int64_t> shape) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape), .device = device_};
  if (byte_size(tensor) == 0) return tensor;
  if (!consumer_) consumer_ = std::make_shared<Consumer>();
  card_->check(card_->plugin_.allocate(card_->handle_, byte_size(tensor), &tensor.data));
  tensor.owner = {tensor.data, [card = card_, consumer = consumer_](void* data) {
                    if (card->process_.forked()) return;
                    const std::lock_guard lock(consumer->mutex);
                    card->plugin_.release(card->handle_, data,
                                          consumer->stream ? &*consumer->stream : nullptr);
                  }};
  return tensor;
}

void Ticket::make_wait(void* stream) const {
  if (card_->finished_ < jobs_) {
    if (card_->aborted_) {
      fail(ErrorCode::Shutdown, "the engine failed before the device had finished the operation");
    }
    card_->check(card_->plugin_.follow(card_->handle_, stream, jobs_));
  }
  // Without a job, nothing orders the stream after the allocation.
  if (!consumer_ || jobs_ == 0) return;
  const std::lock_guard lock(consumer_->mutex);
  consumer_->stream = stream;
}

}  // namespace roundel::detail
