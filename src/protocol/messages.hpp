#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <boost/container/small_vector.hpp>

#include "roundel/error.hpp"
#include "roundel/tensor.hpp"
#include "util/collective.hpp"
#include "util/time.hpp"

// A *key* is what an operation is negotiated under; see keys.hpp. Times are on rank 0's clock.
namespace roundel::detail {

/// Operations with equal Actions can be fused. Fields that a collective ignores keep their
/// defaults.
struct Action {
  Collective collective = Collective::Barrier;
  ReduceOp op = ReduceOp::Sum;
  Compression compression = Compression::None;
  int root = 0;
  double prescale = 1.0;
  double postscale = 1.0;
  DeviceType device = DeviceType::Cpu;

  bool operator==(const Action&) const = default;
};

struct TensorType {
  DType dtype = DType::Float32;
  /// For allgather and alltoall, the shape of one row.
  boost::container::small_vector<std::int64_t, 4> shape{};

  bool operator==(const TensorType&) const = default;

  [[nodiscard]] std::size_t bytes() const {
    std::size_t bytes = size_of(dtype);
    for (const std::int64_t extent : shape) bytes *= static_cast<std::size_t>(extent);
    return bytes;
  }
};

/// All that ranks must agree on. A group of tensors is one operation.
struct Signature {
  Action action{};
  boost::container::small_vector<TensorType, 1> tensors{};

  bool operator==(const Signature&) const = default;
};

/// When a rank submitted an operation.
struct Arrival {
  Time time{};
  int rank = 0;

  bool operator<(const Arrival& other) const { return time < other.time; }
};

/// A rank's rows: in each tensor of an allgather, or for each member in an alltoall.
struct Extent {
  int rank = 0;
  std::vector<std::int64_t> rows{};
};

/// Ranks that submitted the same signature.
struct MismatchGroup {
  Signature signature{};
  std::vector<int> ranks{};
};

/// Says that all members in the sender's subtree have submitted `key`, or have joined.
struct ReadyRequest {
  std::string key{};
  Signature signature{};
  /// On a GPU, registered memory counts as the arena.
  bool in_arena = false;
  Arrival last{};
  std::vector<Extent> extents{};
  /// The members that had joined.
  std::vector<int> absent{};
  /// Empty if all signatures in the subtree match. Otherwise it lists every rank that submitted the
  /// operation.
  std::vector<MismatchGroup> mismatch_groups{};
  /// The ranks in `absent` that have exited. Rank 0 may get this before their Joined messages.
  std::vector<int> exited{};
};

/// Says that a rank submits nothing more until all have joined.
struct Joined {
  Arrival arrival{};
  /// It will never submit again, and operations that need it must fail.
  bool has_exited = false;
};

/// Operations of one process set that run as one collective.
struct Batch {
  struct Entry {
    std::string key{};
    Arrival last{};
    /// The extents' rows, one rank after another.
    std::vector<std::int64_t> rows{};
  };
  std::vector<Entry> entries{};
  bool in_arena = false;
  /// Members that take no part, in ascending order.
  std::vector<int> absent{};
};

/// Fails an operation on every rank that submitted it.
struct Rejection {
  std::string key{};
  std::string message{};
  std::vector<int> absent{};
  /// The member whose exit is the cause, or -1.
  int exited_rank = -1;
};

/// Ends the job's engines. It travels up from the rank that leaves, and down as the last decision.
struct Shutdown {
  std::string cause{};
  ErrorCode code = ErrorCode::Shutdown;
  /// Some rank has stopped working, so earlier decisions are abandoned too.
  bool abrupt = false;
  /// The rank that left, failed or was lost, or -1 if no single rank is the cause.
  int origin_rank = -1;
};

/// Identifies an operation in a stall report or a timeline event.
struct OpInfo {
  std::string key{};
  Collective collective = Collective::Barrier;
};

/// Tells rank 0 that some of the sender's operations have been in flight for a long time.
struct StallNotice {
  std::vector<OpInfo> op_infos{};
  Time age{};
};

/// Asks each rank for a StallReply. All ranks see it at the same place in the log, so the replies
/// form a consistent snapshot.
struct StallQuery {
  std::vector<OpInfo> op_infos{};
};

struct StallReply {
  int rank = 0;
  /// The indices of the query's operations that this rank has in flight.
  std::vector<int> submitted{};
  /// The first few of its operations: those that a thread waits for, and then the oldest.
  std::vector<OpInfo> in_flight{};
  std::uint64_t in_flight_count = 0;
  std::uint64_t awaited_count = 0;
  /// For how long a thread has been waiting.
  Time blocked{};
  bool joined = false;
};

/// Starts or stops the recording of events on all ranks.
struct Tracing {
  bool on = false;
};

struct Event {
  enum class Kind : std::uint8_t {
    Submitted,
    /// The operation ran from `begin` to `end`; `peer` was the last to submit it.
    Ran,
    Failed,
    /// The rank had nothing to run because it was waiting for `peer`.
    Waited,
    /// The rank ran a batch of `count` operations.
    RanBatch,
  };
  Kind kind = Kind::Submitted;
  OpInfo op_info{};
  Time begin{};
  Time end{};
  int peer = 0;
  std::uint64_t count = 0;
  std::uint64_t bytes = 0;
  std::string error{};
};

struct Trace {
  int rank = 0;
  std::vector<Event> events{};
  /// The rank has stopped recording.
  bool last = false;
};

/// One entry of the log, which every rank takes in the same order.
using Decision = std::variant<Batch, Rejection, Shutdown, StallQuery, Tracing>;

/// A message that is forwarded to rank 0 without being merged.
using RootMessage = std::variant<StallNotice, StallReply, Trace>;

/// A child's last message, so that no message is left unread at the end.
struct ShutdownAck {};

using Report = std::variant<ReadyRequest, Joined, Shutdown, RootMessage, ShutdownAck>;

}  // namespace roundel::detail
