#pragma once

#include <algorithm>
#include <cstddef>

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// Forwards standard input to mpiexec no faster than rank 0 reads it, since Hydra ends the job if
/// its pipe fills up. If the input is a terminal, mpiexec reads it directly.
class StdinForwarder {
 public:
  StdinForwarder();

  [[nodiscard]] int for_mpiexec() const { return is_relayed_ ? pipe_.reader.number() : 0; }
  /// Call this in the process that starts mpiexec, or the input would never reach its end.
  void close_writer() { pipe_.writer.close(); }

  /// The descriptor to wait for, or -1.
  [[nodiscard]] int descriptor() const;
  void relay();
  void acknowledge(std::size_t bytes) { under_way_ -= std::min(bytes, under_way_); }

 private:
  bool is_relayed_;
  Pipe pipe_;
  std::size_t under_way_ = 0;
};

}  // namespace roundel::launcher
