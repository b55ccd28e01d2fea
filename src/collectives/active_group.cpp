#include "collectives/active_group.hpp"

#include <algorithm>

namespace roundel::detail {
namespace {

Layout layout_of(const Layout& job, std::vector<int> ranks) {
  for (int& rank : ranks) rank = job.host_of(rank);
  return Layout(ranks);
}

}  // namespace

ActiveGroup::ActiveGroup(const Host& host, std::vector<int> job_ranks)
    : host_(host),
      job_ranks_(std::move(job_ranks)),
      layout_(layout_of(host.layout(), job_ranks_)),
      rank_(rank_of(host.rank())) {
  for (const int rank : layout_.ranks_beside(rank_)) {
    neighbours_.push_back(host.layout().local_rank(job_rank(rank)));
  }
}

int ActiveGroup::rank_of(int job_rank) const {
  return static_cast<int>(std::lower_bound(job_ranks_.begin(), job_ranks_.end(), job_rank) -
                          job_ranks_.begin());
}

void ActiveGroup::arrive() {
  barrier_ = ++next_barrier_;
  segment(local_rank()).barrier_counter.store(barrier_);
  arrived_ = 0;
  for (int local = 0; local < local_size(); ++local) {
    if (local != local_rank()) segment(local).notifier.notify();
  }
}

bool ActiveGroup::have_all_arrived() {
  for (; arrived_ < local_size(); ++arrived_) {
    if (arrived_ != local_rank() && segment(arrived_).barrier_counter.load() < barrier_)
      return false;
  }
  return true;
}

}  // namespace roundel::detail
