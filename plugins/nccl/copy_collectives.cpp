// The collectives that only move bytes. What is one stretch of memory goes to NCCL where it lies,
// and the rest through cells of the buffer. Ranks may differ in that, and still make the same
// calls.

#include <algorithm>

#include "collectives.hpp"
#include "packer.hpp"
#include "util/fail.hpp"

namespace roundel::nccl {
namespace {

/// One round's way into NCCL and out of it.
class Staging {
 public:
  const std::byte* source(const Parcel& parcel, Range range, std::byte* cell) {
    if (const std::byte* input = parcel.contiguous_input(range)) return input;
    pack_.gather(parcel, range, cell);
    return cell;
  }
  std::byte* target(const Parcel& parcel, Range range, std::byte* cell) {
    if (std::byte* output = parcel.contiguous_output(range)) return output;
    unpack_.scatter(cell, parcel, range);
    return cell;
  }
  void around(const Team& team, auto&& communicate) {
    pack_.launch_in(team.stream);
    communicate();
    unpack_.launch_in(team.stream);
  }

 private:
  Packer pack_;
  Packer unpack_;
};

struct Portion {
  int root;
  const Parcel* parcel;
  Range range;
};

void broadcast(const Team& team, std::span<const Portion> portions, std::size_t cell_bytes) {
  Staging staging;
  std::vector<std::pair<const std::byte*, std::byte*>> ends;
  for (const auto& [root, parcel, range] : portions) {
    std::byte* const cell = team.buffer.data() + ends.size() * cell_bytes;
    std::byte* const target = staging.target(*parcel, range, cell);
    ends.emplace_back(root == team.rank() ? staging.source(*parcel, range, cell) : target, target);
  }
  staging.around(team, [&] {
    team.communicator.group("a broadcast", [&](const Library& nccl, ncclComm_t comm) {
      ncclResult_t result = ncclSuccess;
      for (std::size_t index = 0; const Portion& portion : portions) {
        const auto [source, target] = ends[index++];
        result = nccl.broadcast(source, target, portion.range.size(), ncclUint8, portion.root, comm,
                                team.stream);
      }
      return result;
    });
  });
}

/// Every rank gives that range of its parcel.
void allgather(const Team& team, std::span<const Parcel> sources, Range range) {
  const std::size_t bytes = range.size();
  std::byte* target = joint_output(sources, range);
  Packer unpack;
  if (target == nullptr) {
    target = team.buffer.data();
    for (int rank = 0; rank < team.size(); ++rank)
      unpack.scatter(target + rank * bytes, sources[rank], range);
  }
  Staging staging;
  const std::byte* source =
      staging.source(sources[team.rank()], range, team.buffer.data() + team.rank() * bytes);
  staging.around(team, [&] {
    team.communicator.group("an allgather", [&](const Library& nccl, ncclComm_t comm) {
      return nccl.allgather(source, target, bytes, ncclUint8, comm, team.stream);
    });
  });
  unpack.launch_in(team.stream);
}

}  // namespace

std::size_t cell_length(std::size_t bytes, std::size_t cells, std::size_t element_size) {
  const std::size_t length = bytes / cells / element_size / Range::kGrain * Range::kGrain;
  if (length == 0) {
    detail::fail(ErrorCode::OutOfMemory, "ROUNDEL_DEVICE_BUFFER is too small for so many ranks");
  }
  return length;
}

void trade(const Team& team, std::span<const Trade> trades) {
  team.communicator.group("an exchange", [&](const Library& nccl, ncclComm_t comm) {
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < team.size(); ++peer) {
      const auto [outgoing, incoming] = trades[peer];
      if (!outgoing.empty())
        result = nccl.send(outgoing.data(), outgoing.size(), ncclUint8, peer, comm, team.stream);
      if (!incoming.empty())
        result = nccl.receive(incoming.data(), incoming.size(), ncclUint8, peer, comm, team.stream);
    }
    return result;
  });
}

void spread(const Team& team, std::span<const Parcel> sources) {
  std::vector<Portion> wholes;
  for (int rank = 0; const Parcel& source : sources) {
    if (source.all().size() > 0) wholes.push_back({rank, &source, source.all()});
    ++rank;
  }
  if (wholes.empty()) return;
  const std::size_t cell = cell_length(team.buffer.size(), wholes.size(), 1);
  if (wholes.size() == 1) {
    Portion portion = wholes.front();
    for (const Range window : portion.parcel->windows(cell, cell)) {
      portion.range = window;
      broadcast(team, {&portion, 1}, cell);
    }
    return;
  }
  for (std::size_t round = 0;; ++round) {
    std::vector<Portion> portions;
    for (const auto& [root, parcel, all] : wholes) {
      if (const Range range = all.chunk(round, cell); range.size() > 0)
        portions.push_back({root, parcel, range});
    }
    if (portions.empty()) return;
    const Range first = portions.front().range;
    const auto is_like_first = [&](const Portion& other) { return other.range.end == first.end; };
    if (std::count_if(portions.begin(), portions.end(), is_like_first) == team.size()) {
      allgather(team, sources, first);
    } else {
      broadcast(team, portions, cell);
    }
  }
}

// Only the two ranks of a pair need agree on its rounds.
void alltoall(const Team& team, std::span<const Parcel> outgoing,
              std::span<const Parcel> incoming) {
  const std::size_t cell = cell_length(team.buffer.size(), 2 * team.size(), 1);
  std::vector<Trade> trades(team.size());
  for (std::size_t round = 0;; ++round) {
    Staging staging;
    std::size_t bytes = 0;
    for (int peer = 0; peer < team.size(); ++peer) {
      std::byte* const cells = team.buffer.data() + 2 * peer * cell;
      const Range out = outgoing[peer].all().chunk(round, cell);
      const Range in = incoming[peer].all().chunk(round, cell);
      trades[peer] = {{staging.source(outgoing[peer], out, cells), out.size()},
                      {staging.target(incoming[peer], in, cells + cell), in.size()}};
      bytes += out.size() + in.size();
    }
    if (bytes == 0) return;
    staging.around(team, [&] { trade(team, trades); });
  }
}

}  // namespace roundel::nccl
