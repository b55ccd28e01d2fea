#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/active_group.hpp"
#include "collectives/fused_view.hpp"
#include "collectives/inter_host_allreduce.hpp"
#include "kernels/reducer.hpp"
#include "transport/network.hpp"
#include "transport/task.hpp"

namespace roundel::detail {

/// Reduces a batch in host memory. Every path reduces an element in rank order within a host, and
/// then in host order, so neither the path nor the batch can change a bit of the result.
///
/// The batch is cut into chunks, and each chunk into parts. A part's *owner* is the rank that
/// reduces it for its host, and exchanges it with the owners of that part on other hosts.
class Allreduce {
 public:
  Allreduce(Network& network, const Host& host);

  /// `fused` must outlive the task. `in_arena` says that every rank's tensors are in its arena.
  Task run(ActiveGroup& group, const Reduction& reduction, const FusedView& fused, bool in_arena);

  /// The memory that unfinished transfers may still access, apart from the staging buffer.
  [[nodiscard]] std::shared_ptr<void> buffer_owner() const;

 private:
  void cut_into_chunks(std::size_t most_elements);
  Task in_one_step();
  Task in_chunks();
  Task across_hosts(std::size_t step);

  void publish_locations();
  void collect_and_stage(std::size_t step);
  void reduce(std::size_t chunk);
  void reduce_compressed(std::size_t chunk);
  void deliver(std::size_t chunk);
  void add_neighbour_targets(std::size_t chunk, const FusedView::Span& span);

  [[nodiscard]] const std::byte* input_as_partial(Range part) const;
  [[nodiscard]] Range part_of(std::size_t chunk, int owner) const;
  /// The address of one element of a chunk in the staging buffer of rank `local`.
  [[nodiscard]] std::byte* in_staging(int local, std::size_t chunk, std::size_t position) const;

  /// Set only if the job spans hosts.
  std::optional<InterHostAllreduce> inter_host_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;

  // The state of the running batch.
  ActiveGroup* group_ = nullptr;
  /// How many chunks fit in a staging buffer.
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
