#include "engine/operations/process_set.hpp"

#include <algorithm>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "util/fail.hpp"

namespace roundel {

using detail::refuse;

ProcessSet::ProcessSet(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  if (ranks.empty()) refuse("a process set needs at least one rank");
  if (ranks.front() < 0) refuse("a process set cannot hold the negative rank {}", ranks.front());
  if (const auto twice = std::adjacent_find(ranks.begin(), ranks.end()); twice != ranks.end()) {
    refuse("a process set lists rank {} twice", *twice);
  }
  std::string scope = detail::scope_for(ranks);
  members_ = std::make_shared<detail::Members>(detail::Members{std::move(ranks), std::move(scope)});
}

std::span<const int> ProcessSet::ranks() const noexcept {
  return members_ ? members_->ranks : std::span<const int>();
}

std::shared_ptr<const detail::Members> detail::Members::of(const ProcessSet& set, int rank,
                                                           int job_size) {
  if (!set.members_) return nullptr;
  const std::vector<int>& ranks = set.members_->ranks;
  if (ranks.back() >= job_size) {
    refuse("its process set holds rank {}, but this job has ranks 0 to {}", ranks.back(),
           job_size - 1);
  }
  if (!std::binary_search(ranks.begin(), ranks.end(), rank)) {
    refuse("rank {} is not in its process set, which holds {}", rank, describe_ranks(ranks));
  }
  return std::ssize(ranks) == job_size ? nullptr : set.members_;
}

}  // namespace roundel
