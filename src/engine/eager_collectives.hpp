#pragma once

#include <cstddef>
#include <vector>

#include "engine/operations/operation.hpp"
#include "transport/eager_slots.hpp"
#include "util/range.hpp"

namespace roundel::detail {

/// Runs a small collective of all ranks without negotiating it. Each rank offers a hash of the
/// operation's key and signature together with its input, and computes its output from all offers.
class EagerCollectives {
 public:
  EagerCollectives(const Host& host, EagerSlots& slots);

  /// Returns false if the operation must be negotiated. The result may differ between ranks.
  bool offer(const Operation& operation);
  /// Writes the output once the offers have matched. Returns the latest submission.
  Arrival complete(Operation& operation);

 private:
  [[nodiscard]] bool suits(const Operation& operation) const;
  [[nodiscard]] Range own_share(const Operation& operation) const;
  [[nodiscard]] const std::byte* input_of(int rank, const Operation& operation,
                                          std::size_t bytes) const;
  void reduce(const Operation& operation, std::size_t offset, std::size_t bytes);
  void gather(Operation& operation);

  const Host& host_;
  EagerSlots& slots_;
  int size_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel::detail
