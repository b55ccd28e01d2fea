#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/roundel.h"

namespace roundel::tensorflow {

enum class Kind : std::uint8_t {
  Allreduce,
  Broadcast,
  Allgather,
  Alltoall,
  Reducescatter,
  Barrier,
  Join,
};

/// What an operation does. It reaches the op as a tensor of JSON, and not as attributes, because
/// eager TensorFlow keeps a kernel for every combination of attributes that it has seen.
struct Request {
  Kind kind = Kind::Barrier;
  std::string name{};
  std::vector<std::int32_t> ranks{};
  std::int32_t op = ROUNDEL_SUM;
  double prescale = 1.0;
  double postscale = 1.0;
  std::int32_t compression = ROUNDEL_UNCOMPRESSED;
  std::int32_t root = 0;
  /// Whether the node's name and the loop's iteration stand for `name`.
  bool by_node = false;
  /// Whether it waits for an operation of the same name, instead of failing.
  bool takes_turns = false;
  /// Whether its wait must leave TensorFlow's thread free for other nodes.
  bool yields = false;
  /// Added to the message if the ranks disagree.
  std::string advice{};

  static Request parse(std::string_view text);

  /// Valid while this lives.
  [[nodiscard]] roundel_options options() const;
  [[nodiscard]] bool keeps_shapes() const {
    return kind == Kind::Allreduce || kind == Kind::Broadcast;
  }
};

}  // namespace roundel::tensorflow
