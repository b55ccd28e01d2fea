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

std::string list(std::span<const Subject> subjects, std::size_t total) {
  std::vector<std::string> labels;
  for (const Subject& subject : subjects) {
    labels.push_back(describe_operation(subject.collective, subject.key));
  }
  if (total > subjects.size()) labels.push_back(fmt::format("{} more", total - subjects.size()));
  return fmt::to_string(fmt::join(labels, ", "));
}

std::string state_of(const Answer& answer) {
  const std::span all(answer.in_flight);
  const std::size_t awaited = std::min(answer.awaited_count, all.size());
  std::string state = "not waiting";
  if (awaited > 0) state = "waiting for " + list(all.first(awaited), answer.awaited_count);
  if (const std::size_t others = answer.in_flight_count - answer.awaited_count; others > 0) {
    state += "; in flight: " + list(all.subspan(awaited), others);
  }
  return state;
}

}  // namespace

std::string describe_waits(std::span<const Answer> answers) {
  std::map<std::string, std::vector<int>> ranks_by_state;
  for (const Answer& answer : answers) ranks_by_state[state_of(answer)].push_back(answer.rank);
  std::vector<std::string> lines(answers.size());
  for (const auto& [state, ranks] : ranks_by_state) {
    lines[ranks.front()] = fmt::format("  {}: {}", describe_ranks(ranks), state);
  }
  std::erase(lines, "");
  return join_lines(std::move(lines));
}

std::string describe_missing(std::span<const Subject> subjects, std::span<const Answer> answers) {
  std::map<int, std::vector<Subject>> missing;
  for (int index = 0; index < std::ssize(subjects); ++index) {
    const auto has = [&](const Answer& answer) {
      return std::binary_search(answer.submitted.begin(), answer.submitted.end(), index);
    };
    // It may have completed since the complaint.
    if (std::none_of(answers.begin(), answers.end(), has)) continue;
    const Subject& subject = subjects[index];
    for (const int rank : members_of(scope_of(subject.key), static_cast<int>(answers.size()))) {
      if (!has(answers[rank]) && !answers[rank].joined) missing[rank].push_back(subject);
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
