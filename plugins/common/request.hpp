#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/roundel.h"
#include "util/collective.hpp"

namespace roundel::plugin {

using detail::Collective;

/// How long a start op on a GPU waits for its bucket to be enqueued. The host runs far ahead of the
/// GPU. If it submitted all buckets at once, the engine would fuse them into one batch, which could
/// not begin before the last gradient exists.
constexpr std::chrono::milliseconds kTimeToEnqueue{1};

/// The collective that a framework's native op should run. Python sends it as JSON.
struct Request {
  Collective kind = Collective::Barrier;
  std::string name{};
  std::vector<std::int32_t> ranks{};
  std::int32_t op = ROUNDEL_SUM;
  double prescale = 1.0;
  double postscale = 1.0;
  std::int32_t compression = ROUNDEL_UNCOMPRESSED;
  std::int32_t root = 0;
  /// Added to the message if the ranks disagree.
  std::string advice{};

  // For TensorFlow's ops:
  /// Whether the operation is named after its graph node and loop iteration, instead of `name`.
  bool by_node = false;
  /// Whether it waits for an operation of the same name, instead of failing.
  bool takes_turns = false;
  /// Whether its wait must leave TensorFlow's thread free for other nodes.
  bool yields = false;

  // For XLA's handlers, whose shapes are fixed when they are compiled:
  /// An alltoall's splits. If empty, they are equal.
  std::vector<std::int64_t> splits{};
  std::vector<std::int64_t> received_splits{};
  /// Added to the error message if the received row counts differ from the expected ones.
  std::string advice_on_rows{};

  static Request parse(std::string_view text);

  /// If `outputs` is empty, the allocator creates them. If the allocator is null too, the engine
  /// does.
  roundel_status submit(std::span<const roundel_tensor> inputs,
                        std::span<const roundel_tensor> outputs,
                        std::span<const std::int64_t> sent_splits, void* stream,
                        const roundel_allocator* allocator, roundel_work** work) const;
  [[nodiscard]] bool keeps_shapes() const {
    return kind == Collective::Allreduce || kind == Collective::Broadcast;
  }
};

}  // namespace roundel::plugin
