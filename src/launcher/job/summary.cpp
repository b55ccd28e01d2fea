#include "launcher/job/summary.hpp"

#include <algorithm>
#include <vector>

namespace roundel::launcher {
namespace {

constexpr std::ptrdiff_t kMostRows = 16;
/// A wait below this share of a rank's time shows as 0%, and the rank waited for is not named.
constexpr double kLeastShare = 0.005;

}  // namespace

void Summary::add(int rank, const detail::TimeReport& report) {
  Row& row = rows_[rank];
  row.computing += report.computing;
  row.communicating += report.communicating;
  row.waiting += report.waiting;
  if (report.awaited_rank >= 0) row.awaited[report.awaited_rank] += report.awaited_for;
}

std::string Summary::Row::text(int rank) const {
  const auto percent = [&](double seconds) { return std::max(0.0, 100 * seconds / total()); };
  std::string line = fmt::format("{:6} {:9.1f} {:9.0f}% {:13.0f}% {:7.0f}%", rank, total(),
                                 percent(computing), percent(communicating), percent(waiting));
  const auto longest = std::ranges::max_element(awaited, {}, &std::pair<const int, double>::second);
  if (longest != awaited.end() && longest->second >= kLeastShare * total())
    line += fmt::format("  rank {}", longest->first);
  return line;
}

Words Summary::lines() const {
  if (rows_.empty())
    return {"there is no summary, since the job ended before any rank had reported its time"};
  std::vector<int> shown;
  shown.reserve(rows_.size());
  for (const auto& [rank, row] : rows_) shown.push_back(rank);
  const std::ptrdiff_t hidden = std::ssize(shown) - kMostRows;
  if (hidden > 0) {
    std::ranges::sort(shown, {},
                      [&](int rank) { return rows_.at(rank).waiting / rows_.at(rank).total(); });
    shown.erase(shown.begin() + kMostRows / 2, shown.end() - kMostRows / 2);
    std::ranges::sort(shown);
  }
  Words lines{"where the time went after init():",
              "  rank   seconds  computing  communicating  waiting  mostly for"};
  for (const int rank : shown) lines.push_back(rows_.at(rank).text(rank));
  if (hidden > 0)
    lines.push_back(
        fmt::format("these ranks waited the least or the most; {} lie between", hidden));
  return lines;
}

}  // namespace roundel::launcher
