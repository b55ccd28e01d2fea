// The collectives that only copy bytes. NCCL gets contiguous memory directly, and other memory
// through the fusion buffer. Either way the NCCL calls are the same, so each rank can choose for
// itself.

#include <algorithm>

#include "nccl/collectives/collectives.hpp"
#include "nccl/collectives/packer.hpp"
#include "util/fail.hpp"

namespace roundel::nccl {
namespace {

/// Stages one round's data before and after its NCCL calls.
class Staging {
 public:
  const std::byte* source(const FusedView& fused, Range range, std::byte* region) {
    if (const std::byte* input = fused.contiguous_input(range)) return input;
    pack_.gather(fused, range, region);
    return region;
  }
  std::byte* target(const FusedView& fused, Range range, std::byte* region) {
    if (std::byte* output = fused.contiguous_output(range)) return output;
    unpack_.scatter(region, fused, range);
    return region;
  }
  void around(const ActiveGroup& group, auto&& communicate) {
    pack_.launch_in(group.stream);
    communicate();
    unpack_.launch_in(group.stream);
  }

 private:
  Packer pack_;
  Packer unpack_;
};

struct Slice {
  int root;
  const FusedView* fused;
  Range range;
};

void broadcast(const ActiveGroup& group, std::span<const Slice> slices, std::size_t region_bytes) {
  Staging staging;
  std::vector<std::pair<const std::byte*, std::byte*>> ends;
  for (const auto& [root, fused, range] : slices) {
    std::byte* const region = group.buffer.data() + ends.size() * region_bytes;
    std::byte* const target = staging.target(*fused, range, region);
    ends.emplace_back(root == group.rank() ? staging.source(*fused, range, region) : target,
                      target);
  }
  staging.around(group, [&] {
    group.communicator.run_grouped("a broadcast", [&](const Library& nccl, ncclComm_t comm) {
      ncclResult_t result = ncclSuccess;
      for (std::size_t index = 0; const Slice& slice : slices) {
        const auto [source, target] = ends[index++];
        result = nccl.broadcast(source, target, slice.range.size(), ncclUint8, slice.root, comm,
                                group.stream);
      }
      return result;
    });
  });
}

/// Every rank contributes that range of its view.
void allgather(const ActiveGroup& group, std::span<const FusedView> sources, Range range) {
  const std::size_t bytes = range.size();
  std::byte* target = joint_output(sources, range);
  Packer unpack;
  if (target == nullptr) {
    target = group.buffer.data();
    for (int rank = 0; rank < group.size(); ++rank)
      unpack.scatter(target + rank * bytes, sources[rank], range);
  }
  Staging staging;
  const std::byte* source =
      staging.source(sources[group.rank()], range, group.buffer.data() + group.rank() * bytes);
  staging.around(group, [&] {
    group.communicator.run_grouped("an allgather", [&](const Library& nccl, ncclComm_t comm) {
      return nccl.allgather(source, target, bytes, ncclUint8, comm, group.stream);
    });
  });
  unpack.launch_in(group.stream);
}

}  // namespace

std::size_t region_length(std::size_t bytes, std::size_t regions, std::size_t element_size) {
  const std::size_t length = bytes / regions / element_size / Range::kGrain * Range::kGrain;
  if (length == 0) {
    detail::fail(ErrorCode::OutOfMemory, "ROUNDEL_DEVICE_BUFFER is too small for so many ranks");
  }
  return length;
}

void send_recv(const ActiveGroup& group, std::span<const SendRecv> transfers) {
  group.communicator.run_grouped("an exchange", [&](const Library& nccl, ncclComm_t comm) {
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < group.size(); ++peer) {
      const auto [outgoing, incoming] = transfers[peer];
      if (!outgoing.empty())
        result = nccl.send(outgoing.data(), outgoing.size(), ncclUint8, peer, comm, group.stream);
      if (!incoming.empty())
        result =
            nccl.receive(incoming.data(), incoming.size(), ncclUint8, peer, comm, group.stream);
    }
    return result;
  });
}

void broadcast_allgather(const ActiveGroup& group, std::span<const FusedView> sources) {
  std::vector<Slice> wholes;
  for (int rank = 0; const FusedView& source : sources) {
    if (source.all().size() > 0) wholes.push_back({rank, &source, source.all()});
    ++rank;
  }
  if (wholes.empty()) return;
  const std::size_t region = region_length(group.buffer.size(), wholes.size(), 1);
  if (wholes.size() == 1) {
    Slice slice = wholes.front();
    for (const Range window : slice.fused->windows(region, region)) {
      slice.range = window;
      broadcast(group, {&slice, 1}, region);
    }
    return;
  }
  for (std::size_t round = 0;; ++round) {
    std::vector<Slice> slices;
    for (const auto& [root, fused, all] : wholes) {
      if (const Range range = all.chunk(round, region); range.size() > 0)
        slices.push_back({root, fused, range});
    }
    if (slices.empty()) return;
    const Range first = slices.front().range;
    const auto is_like_first = [&](const Slice& other) { return other.range.end == first.end; };
    if (std::count_if(slices.begin(), slices.end(), is_like_first) == group.size()) {
      allgather(group, sources, first);
    } else {
      broadcast(group, slices, region);
    }
  }
}

// Only the sender and the receiver need to agree on the number of rounds between them.
void alltoall(const ActiveGroup& group, std::span<const FusedView> outgoing,
              std::span<const FusedView> incoming) {
  const std::size_t region = region_length(group.buffer.size(), 2 * group.size(), 1);
  std::vector<SendRecv> transfers(group.size());
  for (std::size_t round = 0;; ++round) {
    Staging staging;
    std::size_t bytes = 0;
    for (int peer = 0; peer < group.size(); ++peer) {
      std::byte* const regions = group.buffer.data() + 2 * peer * region;
      const Range out = outgoing[peer].all().chunk(round, region);
      const Range in = incoming[peer].all().chunk(round, region);
      transfers[peer] = {{staging.source(outgoing[peer], out, regions), out.size()},
                         {staging.target(incoming[peer], in, regions + region), in.size()}};
      bytes += out.size() + in.size();
    }
    if (bytes == 0) return;
    staging.around(group, [&] { send_recv(group, transfers); });
  }
}

}  // namespace roundel::nccl
