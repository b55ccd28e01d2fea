#include "protocol/tree.hpp"

#include <algorithm>
#include <iterator>

namespace roundel::detail {

Tree::Tree(const Layout& layout) : parents_(layout.size(), kNoParent), children_(layout.size()) {
  std::vector<int> leaders;
  leaders.reserve(layout.host_count());
  for (int host = 0; host < layout.host_count(); ++host) {
    leaders.push_back(layout.ranks_on(host).front());
  }
  // Remote children come first, so that decisions are sent on the slower links first.
  link(leaders);
  for (int host = 0; host < layout.host_count(); ++host) link(layout.ranks_on(host));
}

void Tree::link(const std::vector<int>& ranks) {
  for (std::size_t index = 1; index < ranks.size(); ++index) {
    const int parent = ranks[(index - 1) / kFanOut];
    parents_[ranks[index]] = parent;
    children_[parent].push_back(ranks[index]);
  }
}

std::vector<int> Tree::subtree(int rank) const {
  std::vector<int> ranks{rank};
  for (std::size_t next = 0; next < ranks.size(); ++next) {
    std::ranges::copy(children(ranks[next]), std::back_inserter(ranks));
  }
  return ranks;
}

}  // namespace roundel::detail
