#pragma once

#include <span>
#include <vector>

#include "collectives/broadcast_allgather.hpp"
#include "engine/device/device_context.hpp"
#include "kernels/reducer.hpp"

namespace roundel::detail {

/// The collectives of a team, as jobs of the plugin. A task ends when its job is enqueued.
class DeviceTeam {
 public:
  DeviceTeam(Card& card, int number) : card_(card), number_(number) {}

  /// Gives all ranks the same `objection` if the team cannot be formed.
  Task connect(Team& team, Spread& spread, const Config& config, std::string& objection);
  Task disconnect();

  /// The next job takes the mark over.
  void await(roundel_mark* mark) { marks_.push_back(mark); }
  [[nodiscard]] std::uint64_t last_job() const { return last_job_; }

  Task allreduce(const Reduction& reduction, const Pieces& pieces,
                 std::span<const int> positions = {});
  Task reducescatter(const Reduction& reduction, std::span<const Pieces> shares);
  Task spread(std::span<const Spread::Source> sources);
  Task alltoall(std::span<const Pieces> outgoing, std::span<const Pieces> incoming);

 private:
  void add_parcel(const Pieces& pieces);
  /// Takes the marks and the parcels.
  Task run(int kind, roundel_job job = {});

  Card& card_;
  int number_;
  int size_ = 0;
  roundel_token invitation_{};
  std::uint64_t last_job_ = 0;
  std::vector<roundel_mark*> marks_;
  std::vector<roundel_piece> pieces_;
  std::vector<roundel_parcel> parcels_;
};

}  // namespace roundel::detail
