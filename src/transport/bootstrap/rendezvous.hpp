#pragma once

#include <functional>
#include <optional>
#include <string>

namespace roundel::detail {

/// One value that all ranks can already read and write, such as a key in a torch.distributed
/// group's store. Such a store cannot serve PMI itself: it ends with the group or with Python, and
/// MPI_Finalize needs a barrier after that.
struct SharedValue {
  std::function<void(const std::string&)> set;
  /// Empty until it is set.
  std::function<std::string()> get;
};

/// How the ranks find each other when no MPI launcher has started them. All ranks connect to a
/// store: torchrun's, or else one that rank 0 runs.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  /// The store's address. If `shared_address` is set, `host` only selects the network to use.
  std::string host{};
  int port = 0;
  /// The job's name, by which the store rejects other jobs' ranks.
  std::string job{};
  /// Whether torchrun's own store is at that address already.
  bool is_torch_store = false;
  /// If this is given, the store takes any free port, and rank 0 puts its address here.
  std::optional<SharedValue> shared_address{};
};

}  // namespace roundel::detail
