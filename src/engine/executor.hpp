#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/device/device_backend.hpp"
#include "engine/copy_collectives.hpp"
#include "engine/reduce_collectives.hpp"

namespace roundel::detail {

/// Carries out batches, one at a time. It must see every batch of the log, by run() or by skip().
class Executor {
 public:
  Executor(Network& network, const Host& host, DeviceBackend& device);

  /// `operations` are the batch's entries. Both must outlive the task.
  Task run(const Batch& batch, std::span<Operation* const> operations);
  /// For a batch that this rank takes no part in.
  void skip(const Batch& batch);

  /// For a task that will not be finished.
  void abandon();

 private:
  /// A scope, and who of it is absent.
  using Roster = std::pair<std::string, std::vector<int>>;

  struct Crew {
    std::vector<int> members;
    Team team;
  };

  bool advance_to(const Batch& batch);
  std::shared_ptr<Crew> crew_for_roster();
  Task change_crew(const Batch& batch, std::span<Operation* const> operations);
  Task dispatch(const Batch& batch, std::span<Operation* const> operations);
  Task on_device(Assignment assignment);
  Task carry_out(const Assignment& assignment);

  Network& network_;
  const Host& host_;
  DeviceBackend& device_;
  Cells cells_;
  Allreduce allreduce_;
  Alltoall alltoall_;
  Reductions reductions_;
  Movements movements_;

  // The latest batch of the log.
  std::uint64_t batch_index_ = 0;
  Roster roster_;
  std::map<Roster, std::shared_ptr<Crew>> known_crews_;
  /// That of the latest batch that this rank ran.
  std::shared_ptr<Crew> crew_;
};

}  // namespace roundel::detail
