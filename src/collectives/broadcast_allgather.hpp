#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "collectives/active_group.hpp"
#include "collectives/fused_view.hpp"
#include "transport/network.hpp"
#include "transport/task.hpp"

namespace roundel::detail {

/// Copies bytes from some ranks to all: an allgather, or with one source a broadcast.
///
/// In each round, every source writes its next bytes to the staging buffer of its host's leader.
/// The leaders exchange what they have, and all ranks copy the result out of their leader's buffer.
class BroadcastAllgather {
 public:
  struct Source {
    /// A rank of the active group.
    int rank = 0;
    /// Its elements are bytes. The inputs are read only on that rank.
    FusedView fused{};
  };

  explicit BroadcastAllgather(Network& network) : network_(network) {}

  /// All ranks give the same sources with the same sizes. They must outlive the task.
  Task run(ActiveGroup& group, std::vector<Source>& sources);

 private:
  static constexpr std::size_t kMaxDepth = 4;

  /// What one source contributes to a round.
  struct Region {
    const Source* source;
    Range bytes;
    std::size_t buffer_offset;
  };

  struct Round {
    std::byte* buffer = nullptr;
    /// Sorted by host.
    std::vector<Region> regions;
    /// The host that all regions come from, or -1 if there are several.
    int only_host = -1;
    Transfers incoming;
    Transfers outgoing;
  };

  void prepare(ActiveGroup& group);
  bool plan(Round& round, const std::vector<Source>& sources);
  void write(const Round& round) const;
  void read(const Round& round) const;
  Task across_hosts(std::size_t step, std::size_t rounds);
  void start_transfers(Round& round);
  void forward(Round& round);
  [[nodiscard]] int leader_of(int host) const {
    return group_->job_rank(group_->layout().ranks_on(host).front());
  }

  Network& network_;
  ActiveGroup* group_ = nullptr;
  int hosts_ = 0;
  int own_host_ = 0;
  std::size_t depth_ = 0;
  std::size_t buffer_bytes_ = 0;
  std::array<Round, kMaxDepth> rounds_;
  /// How many bytes of each source have been planned. Shorter sources are finished.
  std::size_t planned_ = 0;
};

}  // namespace roundel::detail
