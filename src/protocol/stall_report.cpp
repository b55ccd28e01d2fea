#include "protocol/stall_report.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include <fmt/ranges.h>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxLines = 64;

std::string join_lines(std::vector<std::string> lines) {
  if (const std::size_t count = lines.size(); count > kMaxLines) {
    lines.resize(kMaxLines);
    lines.push_back(fmt::format("  ... and {} more lines", count - kMaxLines));
  }
  return fmt::to_string(fmt::join(lines, "\n"));
}

std::string list(std::span<const OpInfo> op_infos, std::size_t total) {
  std::vector<std::string> labels;
  for (const OpInfo& op_info : op_infos) {
    labels.push_back(describe_operation(op_info.collective, op_info.key));
  }
  if (total > op_infos.size()) labels.push_back(fmt::format("{} more", total - op_infos.size()));
  return fmt::to_string(fmt::join(labels, ", "));
}

std::string state_of(const StallReply& reply) {
  const std::span all(reply.in_flight);
  const std::size_t awaited = std::min(reply.awaited_count, all.size());
  std::string state = "not waiting";
  if (awaited > 0) state = "waiting for " + list(all.first(awaited), reply.awaited_count);
  if (const std::size_t others = reply.in_flight_count - reply.awaited_count; others > 0) {
    state += "; in flight: " + list(all.subspan(awaited), others);
  }
  return state;
}

}  // namespace

std::string describe_waits(std::span<const StallReply> replies) {
  std::map<std::string, std::vector<int>> ranks_by_state;
  for (const StallReply& reply : replies) ranks_by_state[state_of(reply)].push_back(reply.rank);
  std::vector<std::string> lines(replies.size());
  for (const auto& [state, ranks] : ranks_by_state) {
    lines[ranks.front()] = fmt::format("  {}: {}", describe_ranks(ranks), state);
  }
  std::erase(lines, "");
  return join_lines(std::move(lines));
}

std::string describe_missing(std::span<const OpInfo> op_infos,
                             std::span<const StallReply> replies) {
  std::map<int, std::vector<OpInfo>> missing;
  for (int index = 0; index < std::ssize(op_infos); ++index) {
    const auto has = [&](const StallReply& reply) {
      return std::binary_search(reply.submitted.begin(), reply.submitted.end(), index);
    };
    // It may have completed since the stall notice.
    if (std::none_of(replies.begin(), replies.end(), has)) continue;
    const OpInfo& op_info = op_infos[index];
    for (const int rank : members_of(scope_of(op_info.key), static_cast<int>(replies.size()))) {
      if (!has(replies[rank]) && !replies[rank].joined) missing[rank].push_back(op_info);
    }
  }
  std::vector<std::string> lines;
  lines.reserve(missing.size());
  for (const auto& [rank, theirs] : missing) {
    lines.push_back(fmt::format("{}: [{}]", rank, list(theirs, theirs.size())));
  }
  return join_lines(std::move(lines));
}

}  // namespace roundel::detail
