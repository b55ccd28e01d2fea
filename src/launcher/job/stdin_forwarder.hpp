#pragma once

#include <algorithm>
#include <cstddef>

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// Passes standard input on to mpiexec no faster than rank 0 takes it. Hydra would otherwise end
/// the job once a pipe is full. A terminal is left to mpiexec, since nobody types that fast.
class Input {
 public:
  Input();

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
