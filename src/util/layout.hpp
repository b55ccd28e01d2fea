#pragma once

#include <cstddef>
#include <vector>

namespace roundel::detail {

/// Which ranks share a host. Hosts are numbered by their lowest rank, which leads them.
class Layout {
 public:
  /// Ranks with equal labels share a host.
  explicit Layout(const std::vector<int>& labels);
  /// Every rank on a host of its own.
  static Layout scattered(int size);

  [[nodiscard]] int size() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] int host_count() const { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] int host_of(int rank) const { return host_of_[rank]; }
  [[nodiscard]] int local_rank(int rank) const { return local_rank_[rank]; }
  [[nodiscard]] const std::vector<int>& ranks_on(int host) const { return hosts_[host]; }
  [[nodiscard]] const std::vector<int>& ranks_beside(int rank) const {
    return hosts_[host_of(rank)];
  }
  [[nodiscard]] int smallest_host() const { return smallest_host_; }
  [[nodiscard]] int largest_host() const { return largest_host_; }

 private:
  std::vector<int> host_of_;
  std::vector<int> local_rank_;
  std::vector<std::vector<int>> hosts_;
  int smallest_host_;
  int largest_host_ = 0;
};

}  // namespace roundel::detail
