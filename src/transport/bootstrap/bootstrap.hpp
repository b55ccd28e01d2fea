#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "util/layout.hpp"
#include "util/shared_memory.hpp"

namespace roundel::detail {

/// Starts a job: tells each rank where it is, and lets the ranks agree on settings and map each
/// other's memory. It moves no tensor data; see Network for that.
class Bootstrap {
 public:
  struct Mappings {
    /// Indexed by local rank. Null where a rank offered nothing or its memory could not be mapped.
    std::vector<std::shared_ptr<SharedMemory>> memories;
    /// Why mapping failed, if it did.
    std::string problem;
  };

  virtual ~Bootstrap() = default;

  [[nodiscard]] virtual int rank() const = 0;
  /// Which ranks run on the same machine.
  [[nodiscard]] virtual const Layout& placement() const = 0;
  /// The launcher's number for `rank`. A job may use only some of its processes, in any order.
  [[nodiscard]] virtual int launcher_rank(int rank) const { return rank; }
  /// Whether the engine's own threads may call the job's Network.
  [[nodiscard]] virtual bool takes_threads() const = 0;

  // These block, and all ranks must call them in the same order.

  /// Returns the smallest value that any rank passed.
  virtual std::int64_t minimum(std::int64_t mine) = 0;
  /// Returns whether every rank passed true.
  bool everyone(bool agrees) { return minimum(agrees ? 1 : 0) == 1; }
  /// Offers `mine`, which may be null, to the ranks of this machine, and maps what they offer.
  virtual Mappings share(const std::shared_ptr<SharedMemory>& mine) = 0;
};

}  // namespace roundel::detail
