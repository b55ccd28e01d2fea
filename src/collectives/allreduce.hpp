#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "transport/network.hpp"
#include "collectives/inter_host_allreduce.hpp"
#include "collectives/fused_view.hpp"
#include "collectives/active_group.hpp"
#include "kernels/reducer.hpp"
#include "transport/task.hpp"

namespace roundel::detail {

/// Reduces a batch in host memory. Every path folds an element in rank order within a host, and
/// then in host order, so neither the path nor the batch can change a bit of the result.
///
/// The batch is cut into chunks, and each chunk into one part for each *part owner*: a rank that reduces
/// that part for its host and, across hosts, exchanges it with the same part owner elsewhere.
class Allreduce {
 public:
  Allreduce(Network& network, const Host& host);

  /// `fused` must outlive the task. `in_arena` says that all ranks' tensors lie in their arenas.
  Task run(ActiveGroup& group, const Reduction& reduction, const FusedView& fused, bool in_arena);

  /// What unfinished transfers may touch, beside the staging buffer.
  [[nodiscard]] std::shared_ptr<void> buffer_owner() const;

 private:
  void cut_into_chunks(std::size_t most_elements);
  Task in_one_step();
  Task in_chunks();
  Task across_hosts(std::size_t step);

  void publish_placements();
  void collect_and_stage(std::size_t step);
  void reduce(std::size_t chunk);
  void reduce_compressed(std::size_t chunk);
  void deliver(std::size_t chunk);
  void add_neighbour_targets(std::size_t chunk, const FusedView::Span& span);

  [[nodiscard]] const std::byte* input_as_partial(Range part) const;
  [[nodiscard]] Range part_of(std::size_t chunk, int owner) const;
  /// Where an element of a chunk lies in a rank's staging buffer.
  [[nodiscard]] std::byte* in_staging(int local, std::size_t chunk, std::size_t position) const;

  /// Only in a job that spans hosts.
  std::optional<InterHostAllreduce> inter_host_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;

  // The running batch.
  ActiveGroup* group_ = nullptr;
  /// Chunks that a staging buffer holds.
  std::size_t depth_ = 0;
  std::size_t chunk_bytes_ = 0;
  int owners_ = 0;
  bool exchanges_ = false;
  const FusedView* fused_ = nullptr;
  std::optional<Reducer> reducer_;
  bool in_arena_ = false;
  std::size_t part_elements_ = 0;
  std::size_t chunks_ = 0;
};

}  // namespace roundel::detail
