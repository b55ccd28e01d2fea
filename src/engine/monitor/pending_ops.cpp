#include "engine/monitor/pending_ops.hpp"

#include <algorithm>
#include <vector>

#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxReportedOps = 8;

struct ReportedOp {
  const Operation* operation;
  std::optional<Time> blocked;
};

/// Lists the operations that a thread waits for first, and then the others, oldest first.
std::vector<ReportedOp> list_pending(Registry& registry, Time now) {
  std::vector<ReportedOp> all;
  registry.for_each([&](const Operation& operation) {
    all.push_back({&operation, operation.wait_timer.blocked(now)});
  });
  std::sort(all.begin(), all.end(), [](const ReportedOp& left, const ReportedOp& right) {
    return std::pair(!left.blocked, left.operation->submitted) <
           std::pair(!right.blocked, right.operation->submitted);
  });
  return all;
}

Time age_of(const Operation& operation, Time now) {
  // An exit never counts as stalled: other ranks may still need a long time to save a model.
  if (operation.action().collective == Collective::Exit) return Time::zero();
  if (operation.is_spare_receive()) return operation.wait_timer.blocked(now).value_or(Time::zero());
  return now - operation.submitted;
}

}  // namespace

Time longest_block(Registry& registry, Time now) {
  Time longest{};
  registry.for_each([&](const Operation& operation) {
    longest = std::max(longest, operation.wait_timer.blocked(now).value_or(Time::zero()));
  });
  return longest;
}

std::optional<StallNotice> stall_notice_about(Registry& registry, Time now, Time age) {
  StallNotice stall_notice;
  registry.for_each([&](const Operation& operation) {
    stall_notice.age = std::max(stall_notice.age, age_of(operation, now));
  });
  if (stall_notice.age < age) return std::nullopt;
  for (const auto& [operation, blocked] : list_pending(registry, now)) {
    if (age_of(*operation, now) < age || stall_notice.op_infos.size() == kMaxReportedOps) continue;
    stall_notice.op_infos.push_back(operation->op_info());
  }
  // The wait may have ended meanwhile. Do not send an empty notice, which would be read as a
  // deadlock query.
  if (stall_notice.op_infos.empty()) return std::nullopt;
  return stall_notice;
}

StallReply reply_to(const StallQuery& query, Registry& registry, int rank, Time now) {
  StallReply reply{.rank = rank, .joined = registry.holds(kJoinKey)};
  for (int index = 0; index < std::ssize(query.op_infos); ++index) {
    if (registry.holds(query.op_infos[index].key)) reply.submitted.push_back(index);
  }
  for (const auto& [operation, blocked] : list_pending(registry, now)) {
    if (++reply.in_flight_count <= kMaxReportedOps) reply.in_flight.push_back(operation->op_info());
    if (!blocked) continue;
    ++reply.awaited_count;
    reply.blocked = std::max(reply.blocked, *blocked);
  }
  return reply;
}

}  // namespace roundel::detail
