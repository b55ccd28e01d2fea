#pragma once

#include <vector>

#include "util/layout.hpp"

namespace roundel::detail {

/// The path of ready requests up and of decisions down: the ranks of a host hang under its leader, and the
/// leaders under rank 0.
class Tree {
 public:
  /// A leader has at most twice this many children: on its own host, and on others.
  static constexpr int kFanOut = 8;
  static constexpr int kNoParent = -1;

  explicit Tree(const Layout& layout);

  [[nodiscard]] int size() const { return static_cast<int>(parents_.size()); }
  [[nodiscard]] int parent(int rank) const { return parents_[rank]; }
  [[nodiscard]] const std::vector<int>& children(int rank) const { return children_[rank]; }
  /// The rank and all below it.
  [[nodiscard]] std::vector<int> subtree(int rank) const;

 private:
  void link(const std::vector<int>& ranks);

  std::vector<int> parents_;
  std::vector<std::vector<int>> children_;
};

}  // namespace roundel::detail
