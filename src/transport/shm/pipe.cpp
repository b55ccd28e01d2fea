#include "transport/shm/pipe.hpp"

#include <algorithm>
#include <cstring>

namespace roundel::detail {
namespace {

using Length = std::uint64_t;

}  // namespace

void PipeWriter::queue(std::string_view message) {
  const Length length = message.size();
  backlog_.append(reinterpret_cast<const char*>(&length), sizeof length).append(message);
}

bool PipeWriter::flush() {
  if (backlog_.empty()) return false;
  const std::size_t waiting = backlog_.size() - backlog_sent_;
  if (written_ + waiting > known_read_ + SharedPipe::kCapacity) known_read_ = pipe_->read.load();
  const std::size_t count = std::min(waiting, known_read_ + SharedPipe::kCapacity - written_);
  if (count == 0) return false;

  const std::size_t start = written_ % SharedPipe::kCapacity;
  const std::size_t before_wrap = std::min(count, SharedPipe::kCapacity - start);
  const char* from = backlog_.data() + backlog_sent_;
  std::memcpy(pipe_->bytes.data() + start, from, before_wrap);
  std::memcpy(pipe_->bytes.data(), from + before_wrap, count - before_wrap);
  written_ += count;
  pipe_->written.store(written_);

  backlog_sent_ += count;
  if (backlog_sent_ == backlog_.size()) {
    backlog_.clear();
    backlog_sent_ = 0;
  }
  return true;
}

bool PipeReader::fill() {
  const std::size_t start = read_ % SharedPipe::kCapacity;
  const std::size_t count = pipe_->written.load() - read_;
  if (count == 0) return false;

  arrived_.erase(0, arrived_taken_);
  arrived_taken_ = 0;
  const std::size_t before_wrap = std::min(count, SharedPipe::kCapacity - start);
  arrived_.append(pipe_->bytes.data() + start, before_wrap);
  arrived_.append(pipe_->bytes.data(), count - before_wrap);
  read_ += count;
  return true;
}

bool PipeReader::acknowledge() {
  // Acknowledging can be put off: the writer waits only when the whole ring is unacknowledged.
  if (read_ - acknowledged_ < SharedPipe::kCapacity / 4) return false;
  acknowledged_ = read_;
  pipe_->read.store(read_);
  return true;
}

bool PipeReader::next(std::string_view& message) {
  const std::string_view rest = std::string_view(arrived_).substr(arrived_taken_);
  Length length = 0;
  if (rest.size() < sizeof length) return false;
  std::memcpy(&length, rest.data(), sizeof length);
  if (rest.size() - sizeof length < length) return false;
  message = rest.substr(sizeof length, length);
  arrived_taken_ += sizeof length + length;
  return true;
}

}  // namespace roundel::detail
