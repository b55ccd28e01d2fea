#pragma once

#include <span>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

namespace stand_in {

/// One of NCCL's operations, as data. A message is a heading, which both ends must agree on, and
/// bytes.
struct Call {
  enum class Kind { Allreduce, Reducescatter, Allgather, Broadcast, Send, Receive };

  Kind kind;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  /// The peer of a send or receive, or the root of a broadcast.
  int peer = 0;
  ncclRedOp_t op = ncclSum;
  /// Where its buffers lie in registered memory, if they do.
  std::string registration{};

  [[nodiscard]] bool is_collective() const { return kind != Kind::Send && kind != Kind::Receive; }
  [[nodiscard]] std::size_t input_bytes(int rank, int size) const;
  [[nodiscard]] std::size_t output_bytes(int size) const;
  /// Whether the buffers are aligned, and apart or in place as NCCL defines it.
  [[nodiscard]] bool is_valid(int rank, int size) const;

  [[nodiscard]] std::string heading() const;
  [[nodiscard]] std::string message(int rank, int size, int to) const;
  /// Writes the output from the bytes of the messages.
  void finish(std::span<const std::string_view> received) const;
};

}  // namespace stand_in
