#include "engine/device/device_group.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>

namespace roundel::detail {
namespace {

/// What each rank sends to the others when a group is formed.
struct ConnectInfo {
  roundel_token identity;
  roundel_token unique_id;
  std::uint64_t buffer_bytes;
  std::uint64_t reproducible;
};

std::string why_invalid(const ActiveGroup& group, std::span<const ConnectInfo> infos) {
  std::map<std::string_view, int> holders;
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto& bytes = infos[rank].identity.bytes;
    const auto [holder, is_new] = holders.try_emplace({bytes, sizeof bytes}, rank);
    if (is_new) continue;
    return fmt::format(
        "ranks {} and {} use the same GPU. Give each rank its own, as with "
        "torch.cuda.set_device(hvd.local_rank()), and start no more ranks on a host than it has "
        "GPUs",
        group.job_rank(holder->second), group.job_rank(rank));
  }
  return {};
}

roundel_job job_for(const Reduction& reduction, const FusedView& fused) {
  roundel_job job{};
  job.dtype = static_cast<int>(fused.codec().stored());
  job.wire_dtype = static_cast<int>(reduction.dtype);
  job.op = static_cast<int>(reduction.op);
  job.members = reduction.ranks;
  job.prescale = reduction.prescale;
  job.postscale = reduction.postscale;
  return job;
}

}  // namespace

Task DeviceGroup::connect(ActiveGroup& group, BroadcastAllgather& broadcast_allgather,
                          const Config& config, std::string& error_text) {
  size_ = group.size();
  if (group.rank() == 0) co_await run(ROUNDEL_JOB_INVITE);
  const ConnectInfo own{device_context_.identity(), unique_id_, config.device_buffer,
                        config.reproducible};
  std::vector<ConnectInfo> infos(size_);
  std::vector<BroadcastAllgather::Source> sources(size_);
  for (int rank = 0; rank < size_; ++rank) {
    sources[rank].rank = rank;
    sources[rank].fused.add(&own, &infos[rank], sizeof own);
  }
  co_await broadcast_allgather.run(group, sources);
  error_text = why_invalid(group, infos);
  if (!error_text.empty()) co_return;

  unique_id_ = infos.front().unique_id;
  roundel_job job{};
  job.rank = group.rank();
  job.buffer_bytes = own.buffer_bytes;
  for (const ConnectInfo& info : infos) {
    job.buffer_bytes = std::min(job.buffer_bytes, info.buffer_bytes);
    job.reproducible |= static_cast<int>(info.reproducible);
  }
  co_await run(ROUNDEL_JOB_CONNECT, job);
}

Task DeviceGroup::disconnect() { return run(ROUNDEL_JOB_DISCONNECT); }

Task DeviceGroup::allreduce(const Reduction& reduction, const FusedView& fused, bool registered) {
  add_view(fused);
  roundel_job job = job_for(reduction, fused);
  job.registered = static_cast<int>(registered);
  return run(ROUNDEL_JOB_ALLREDUCE, job);
}

Task DeviceGroup::adasum(const Reduction& reduction, const FusedView& fused,
                         std::span<const int> positions) {
  add_view(fused);
  roundel_job job = job_for(reduction, fused);
  job.positions = positions.data();
  return run(ROUNDEL_JOB_ALLREDUCE, job);
}

Task DeviceGroup::reducescatter(const Reduction& reduction, std::span<const FusedView> shares) {
  for (const FusedView& share : shares) add_view(share);
  return run(ROUNDEL_JOB_REDUCESCATTER, job_for(reduction, shares.front()));
}

Task DeviceGroup::broadcast_allgather(std::span<const BroadcastAllgather::Source> sources) {
  for (const BroadcastAllgather::Source& source : sources) {
    views_.resize(source.rank);
    add_view(source.fused);
  }
  views_.resize(size_);
  return run(ROUNDEL_JOB_SPREAD);
}

Task DeviceGroup::alltoall(std::span<const FusedView> outgoing,
                           std::span<const FusedView> incoming) {
  for (const FusedView& view : outgoing) add_view(view);
  for (const FusedView& view : incoming) add_view(view);
  return run(ROUNDEL_JOB_ALLTOALL);
}

void DeviceGroup::add_view(const FusedView& fused) {
  std::size_t start = 0;
  for (const auto& [input, output, end] : fused.tensors()) {
    pieces_.push_back({input, output, (end - start) * fused.codec().stored_size()});
    start = end;
  }
  views_.push_back({nullptr, fused.tensors().size()});
}

Task DeviceGroup::run(int kind, roundel_job job) {
  const roundel_piece* next = pieces_.data();
  for (roundel_parcel& view : views_) view.pieces = std::exchange(next, next + view.count);
  job.struct_size = sizeof job;
  job.kind = kind;
  job.team = number_;
  job.size = size_;
  job.invitation = &unique_id_;
  job.marks = marks_.data();
  job.mark_count = marks_.size();
  job.parcels = views_.data();
  job.parcel_count = views_.size();
  last_job_ = device_context_.start(job);
  marks_.clear();
  pieces_.clear();
  views_.clear();
  co_await Until([this] { return device_context_.poll().enqueued >= last_job_; });
}

}  // namespace roundel::detail
