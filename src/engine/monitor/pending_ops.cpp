#include "engine/monitor/pending_ops.hpp"

#include <algorithm>
#include <vector>

#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxSubjects = 8;

struct Sighting {
  const Operation* operation;
  std::optional<Time> blocked;
};

/// Those that a thread waits for come first, and then the oldest.
std::vector<Sighting> look(Registry& registry, Time now) {
  std::vector<Sighting> all;
  registry.for_each([&](const Operation& operation) {
    all.push_back({&operation, operation.patience.blocked(now)});
  });
  std::sort(all.begin(), all.end(), [](const Sighting& left, const Sighting& right) {
    return std::pair(!left.blocked, left.operation->submitted) <
           std::pair(!right.blocked, right.operation->submitted);
  });
  return all;
}

}  // namespace

Time longest_block(Registry& registry, Time now) {
  Time longest{};
  registry.for_each([&](const Operation& operation) {
    longest = std::max(longest, operation.patience.blocked(now).value_or(Time::zero()));
  });
  return longest;
}

std::optional<Complaint> complaint_about(Registry& registry, Time now, Time age) {
  Complaint complaint;
  registry.for_each([&](const Operation& operation) {
    complaint.age = std::max(complaint.age, now - operation.submitted);
  });
  if (complaint.age < age) return std::nullopt;
  for (const auto& [operation, blocked] : look(registry, now)) {
    if (now - operation->submitted < age || complaint.subjects.size() == kMaxSubjects) continue;
    complaint.subjects.push_back(operation->subject());
  }
  return complaint;
}

Answer answer_to(const Inquiry& inquiry, Registry& registry, int rank, Time now) {
  Answer answer{.rank = rank, .joined = registry.holds(kJoinKey)};
  for (int index = 0; index < std::ssize(inquiry.subjects); ++index) {
    if (registry.holds(inquiry.subjects[index].key)) answer.submitted.push_back(index);
  }
  for (const auto& [operation, blocked] : look(registry, now)) {
    if (++answer.in_flight_count <= kMaxSubjects) answer.in_flight.push_back(operation->subject());
    if (!blocked) continue;
    ++answer.awaited_count;
    answer.blocked = std::max(answer.blocked, *blocked);
  }
  return answer;
}

}  // namespace roundel::detail
