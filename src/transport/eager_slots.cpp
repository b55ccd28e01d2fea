#include "transport/eager_slots.hpp"

#include <algorithm>
#include <cstring>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// Each rank reads every other rank's slot. With more ranks, negotiating along the tree is faster.
constexpr int kMostEagerRanks = 64;
constexpr int kLooks = 64;
constexpr char kSlotMark = '\xfe';

struct SlotHeader {
  std::uint64_t round;
  std::uint64_t hash;
  Time time;
};

}  // namespace

EagerSlots::EagerSlots(const Host& host, Channel& channel)
    : host_(host), channel_(channel), rank_(host.rank()) {
  const int size = host.layout().size();
  if (size > (host.spans_hosts() ? 2 : kMostEagerRanks)) return;
  if (host.spans_hosts()) remote_ = std::make_unique<Pair>();
  for (int rank = 0; rank < size; ++rank) {
    const bool is_remote = remote_ && rank != rank_;
    slots_.push_back(is_remote ? remote_.get()
                               : &host.segment(host.layout().local_rank(rank)).eager_slots);
  }
}

bool EagerSlots::is_open() {
  if (!has_filled_) return !slots_.empty();
  for (int rank = 0; rank < std::ssize(slots_); ++rank) {
    if (slot(rank).round.load() != round_) return false;
  }
  ++round_;
  has_filled_ = false;
  return true;
}

bool EagerSlots::has_begun() const {
  return std::any_of(slots_.begin(), slots_.end(),
                     [&](const Pair* pair) { return (*pair)[round_ % 2].round.load() == round_; });
}

void EagerSlots::fill(std::uint64_t hash, Time time, std::size_t bytes) {
  EagerSlot& own = slot(rank_);
  own.hash = hash;
  own.time = time;
  own.round.store(round_);
  has_filled_ = true;
  if (remote_) {
    const SlotHeader header{round_, hash, time};
    message_.assign(1, kSlotMark)
        .append(reinterpret_cast<const char*>(&header), sizeof header)
        .append(reinterpret_cast<const char*>(own.payload.data()), bytes);
    return channel_.send(1 - rank_, message_);
  }
  for (int local = 0; local < host_.local_size(); ++local) {
    if (local != host_.local_rank()) host_.segment(local).notifier.notify();
  }
}

EagerSlots::Outcome EagerSlots::outcome() const {
  // Spin briefly: ranks in lockstep offer within nanoseconds, sooner than the caller polls again.
  Outcome outcome = look();
  for (int tries = 0; outcome == Outcome::Pending && !remote_ && tries < kLooks; ++tries)
    outcome = look();
  return outcome;
}

EagerSlots::Outcome EagerSlots::look() const {
  Outcome outcome = Outcome::Matched;
  for (int rank = 0; rank < std::ssize(slots_); ++rank) {
    if (slot(rank).round.load() != round_) {
      outcome = Outcome::Pending;
    } else if (slot(rank).hash != slot(rank_).hash) {
      return Outcome::Failed;
    }
  }
  return outcome;
}

bool EagerSlots::receive(int peer, std::string_view message) {
  if (message.front() != kSlotMark) return false;
  SlotHeader header{};
  const std::size_t start = 1 + sizeof header;
  if (!remote_ || message.size() < start || message.size() - start > EagerSlot::kCapacity)
    fail(ErrorCode::System, "received a malformed slot");
  std::memcpy(&header, &message[1], sizeof header);
  EagerSlot& copy = (*slots_[peer])[header.round % 2];
  copy.hash = header.hash;
  copy.time = header.time;
  std::memcpy(copy.payload.data(), message.data() + start, message.size() - start);
  copy.round.store(header.round);
  return true;
}

}  // namespace roundel::detail
