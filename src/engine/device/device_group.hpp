#pragma once

#include <span>
#include <vector>

#include "collectives/broadcast_allgather.hpp"
#include "engine/device/device_context.hpp"
#include "kernels/reducer.hpp"

namespace roundel::detail {

/// Runs the collectives of an ActiveGroup as jobs of the plugin. `backend.h` calls the group a
/// team. A task ends when its job is enqueued.
class DeviceGroup {
 public:
  DeviceGroup(DeviceContext& device_context, int number)
      : device_context_(device_context), number_(number) {}

  /// If the group cannot be formed, all ranks get the same `error_text`.
  Task connect(ActiveGroup& group, BroadcastAllgather& broadcast_allgather, const Config& config,
               std::string& error_text);
  Task disconnect();

  /// The next job waits for this stream event, and takes ownership of it.
  void await(roundel_mark* mark) { marks_.push_back(mark); }
  [[nodiscard]] std::uint64_t last_job() const { return last_job_; }

  /// For `registered`, see roundel_job.
  Task allreduce(const Reduction& reduction, const FusedView& fused, bool registered);
  Task adasum(const Reduction& reduction, const FusedView& fused, std::span<const int> positions);
  Task reducescatter(const Reduction& reduction, std::span<const FusedView> shares);
  Task broadcast_allgather(std::span<const BroadcastAllgather::Source> sources);
  Task alltoall(std::span<const FusedView> outgoing, std::span<const FusedView> incoming);

 private:
  void add_view(const FusedView& fused);
  /// Starts a job with the dependencies and views that were added since the last one.
  Task run(int kind, roundel_job job = {});

  DeviceContext& device_context_;
  int number_;
  int size_ = 0;
  roundel_token unique_id_{};
  std::uint64_t last_job_ = 0;
  std::vector<roundel_mark*> marks_;
  std::vector<roundel_piece> pieces_;
  std::vector<roundel_parcel> views_;
};

}  // namespace roundel::detail
