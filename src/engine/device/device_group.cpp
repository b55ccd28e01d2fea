#include "engine/device/device_group.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>

namespace roundel::detail {
namespace {

/// What a rank tells the others of a new team.
struct Greeting {
  roundel_token identity;
  roundel_token invitation;
  std::uint64_t buffer_bytes;
  std::uint64_t reproducible;
};

std::string objection_to(const Team& team, std::span<const Greeting> greetings) {
  std::map<std::string_view, int> holders;
  for (int rank = 0; rank < team.size(); ++rank) {
    const auto& bytes = greetings[rank].identity.bytes;
    const auto [holder, is_new] = holders.try_emplace({bytes, sizeof bytes}, rank);
    if (is_new) continue;
    return fmt::format(
        "ranks {} and {} use the same card. Give each rank its own, as with "
        "torch.cuda.set_device(hvd.local_rank()), and start no more ranks on a host than it has "
        "cards",
        team.job_rank(holder->second), team.job_rank(rank));
  }
  return {};
}

roundel_job job_for(const Reduction& reduction, const Pieces& pieces) {
  roundel_job job{};
  job.dtype = static_cast<int>(pieces.codec().stored());
  job.wire_dtype = static_cast<int>(reduction.dtype);
  job.op = static_cast<int>(reduction.op);
  job.members = reduction.ranks;
  job.prescale = reduction.prescale;
  job.postscale = reduction.postscale;
  return job;
}

}  // namespace

Task DeviceTeam::connect(Team& team, Spread& spread, const Config& config, std::string& objection) {
  size_ = team.size();
  if (team.rank() == 0) co_await run(ROUNDEL_JOB_INVITE);
  const Greeting own{card_.identity(), invitation_, config.device_buffer, config.reproducible};
  std::vector<Greeting> greetings(size_);
  std::vector<Spread::Source> sources(size_);
  for (int rank = 0; rank < size_; ++rank) {
    sources[rank].rank = rank;
    sources[rank].pieces.add(&own, &greetings[rank], sizeof own);
  }
  co_await spread.run(team, sources);
  objection = objection_to(team, greetings);
  if (!objection.empty()) co_return;

  invitation_ = greetings.front().invitation;
  roundel_job job{};
  job.rank = team.rank();
  job.buffer_bytes = own.buffer_bytes;
  for (const Greeting& greeting : greetings) {
    job.buffer_bytes = std::min(job.buffer_bytes, greeting.buffer_bytes);
    job.reproducible |= static_cast<int>(greeting.reproducible);
  }
  co_await run(ROUNDEL_JOB_CONNECT, job);
}

Task DeviceTeam::disconnect() { return run(ROUNDEL_JOB_DISCONNECT); }

Task DeviceTeam::allreduce(const Reduction& reduction, const Pieces& pieces,
                           std::span<const int> positions) {
  add_parcel(pieces);
  roundel_job job = job_for(reduction, pieces);
  job.positions = positions.data();
  return run(ROUNDEL_JOB_ALLREDUCE, job);
}

Task DeviceTeam::reducescatter(const Reduction& reduction, std::span<const Pieces> shares) {
  for (const Pieces& share : shares) add_parcel(share);
  return run(ROUNDEL_JOB_REDUCESCATTER, job_for(reduction, shares.front()));
}

Task DeviceTeam::spread(std::span<const Spread::Source> sources) {
  for (const Spread::Source& source : sources) {
    parcels_.resize(source.rank);
    add_parcel(source.pieces);
  }
  parcels_.resize(size_);
  return run(ROUNDEL_JOB_SPREAD);
}

Task DeviceTeam::alltoall(std::span<const Pieces> outgoing, std::span<const Pieces> incoming) {
  for (const Pieces& parcel : outgoing) add_parcel(parcel);
  for (const Pieces& parcel : incoming) add_parcel(parcel);
  return run(ROUNDEL_JOB_ALLTOALL);
}

void DeviceTeam::add_parcel(const Pieces& pieces) {
  std::size_t start = 0;
  for (const auto& [input, output, end] : pieces.tensors()) {
    pieces_.push_back({input, output, (end - start) * pieces.codec().stored_size()});
    start = end;
  }
  parcels_.push_back({nullptr, pieces.tensors().size()});
}

Task DeviceTeam::run(int kind, roundel_job job) {
  const roundel_piece* next = pieces_.data();
  for (roundel_parcel& parcel : parcels_) parcel.pieces = std::exchange(next, next + parcel.count);
  job.struct_size = sizeof job;
  job.kind = kind;
  job.team = number_;
  job.size = size_;
  job.invitation = &invitation_;
  job.marks = marks_.data();
  job.mark_count = marks_.size();
  job.parcels = parcels_.data();
  job.parcel_count = parcels_.size();
  last_job_ = card_.start(job);
  marks_.clear();
  pieces_.clear();
  parcels_.clear();
  co_await Until([this] { return card_.poll().enqueued >= last_job_; });
}

}  // namespace roundel::detail
