#include "util/layout.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace roundel::detail {

Layout::Layout(const std::vector<int>& labels) : smallest_host_(static_cast<int>(labels.size())) {
  std::map<int, int> numbers;
  for (const int label : labels) {
    const auto [entry, is_new] = numbers.emplace(label, host_count());
    if (is_new) hosts_.emplace_back();
    std::vector<int>& ranks = hosts_[entry->second];
    local_rank_.push_back(static_cast<int>(ranks.size()));
    ranks.push_back(size());
    host_of_.push_back(entry->second);
  }
  for (const std::vector<int>& ranks : hosts_) {
    smallest_host_ = std::min(smallest_host_, static_cast<int>(ranks.size()));
    largest_host_ = std::max(largest_host_, static_cast<int>(ranks.size()));
  }
}

Layout Layout::scattered(int size) {
  std::vector<int> labels(size);
  std::iota(labels.begin(), labels.end(), 0);
  return Layout(labels);
}

}  // namespace roundel::detail
