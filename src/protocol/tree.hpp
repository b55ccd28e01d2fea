#pragma once

#include <vector>

#include "util/layout.hpp"

namespace roundel::detail {

/// The tree along which ready requests go up and decisions go down. The ranks of a host are below
/// its leader, and the leaders are below rank 0.
class Tree {
 public:
  /// A leader has at most twice this many children: on its own host, and on others.
  static constexpr int kFanOut = 8;
  static constexpr int kNoParent = -1;

  explicit Tree(const Layout& layout);

  [[nodiscard]] int size() const { return static_cast<int>(parents_.size()); }
  [[nodiscard]] int parent(int rank) const { return parents_[rank]; }
  [[nodiscard]] const std::vector<int>& children(int rank) const { return children_[rank]; }
  /// Returns the rank and all ranks below it.
  [[nodiscard]] std::vector<int> subtree(int rank) const;

 private:
  void link(const std::vector<int>& ranks);

  std::vector<int> parents_;
  std::vector<std::vector<int>> children_;
};

}  // namespace roundel::detail
