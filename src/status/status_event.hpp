#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace roundel::detail {

/// What roundelrun learns about a rank. The comments describe each event's value and text.
enum class EventType : std::uint8_t {
  // From the rank's engine.
  StartingMpi,  ///< It cannot go on until all processes do the same.
  InMpi,        ///< At each init().
  LeftMpi,
  ShutdownReason,  ///< Why it shuts down, such as "raised KeyError".
  Exiting,         ///< The status.
  PeerFailed,      ///< An operation has failed because of this other rank.
  Lost,            ///< The engine cannot go on: the rank that it blames or -1, and the cause.
  TimeSpent,       ///< Under --summary: a TimeReport.
  // From the rank's elastic state.
  Committed,      ///< All hosts have a commit: the state's number, and the commit's.
  Leaving,        ///< It has committed, and exits for a new world to start.
  Pinned,         ///< Its commits cannot leave this host.
  Unrecoverable,  ///< Why a new world would fail too.
  // From the shim that watches the rank.
  Started,
  Alive,
  Stopped,  ///< The signal, or 0 when it goes on.
  Exited,   ///< The status.
  Killed,   ///< The signal.
  Stdout,
  Stderr,
  TookInput,   ///< So many bytes of standard input.
  Result,      ///< A piece of what the function of roundel.run() has returned.
  HostFailed,  ///< It cannot start, or its host is gone: a status for the job, and the cause.
};

struct StatusEvent {
  /// With this much text, an event still passes through a pipe in one atomic write.
  static constexpr std::size_t kMaxText = 4064;

  EventType type;
  int rank = 0;
  int value = 0;
  std::string text{};

  /// Longer text is cut off.
  [[nodiscard]] std::string encode() const;
};

/// Picks status events out of a stream that may have other text between them.
class StatusEventReader {
 public:
  void feed(std::string_view bytes) { unread_.append(bytes); }
  /// Returns the next whole status event, and adds what came before it to `other_text`.
  std::optional<StatusEvent> next(std::string& other_text);

 private:
  std::string unread_;
};

/// For the shim: tells the processes that it starts where to send events. It must keep the
/// descriptor open.
void offer_status_pipe(int descriptor);

/// For the process that becomes the rank: opens the pipe again if a wrapper script has closed it.
void claim_status_pipe();

/// Sends an event to this rank's shim. Returns false, and does nothing, unless this process
/// is a rank of roundelrun's.
bool report_status(EventType type, int value = 0, std::string_view text = {});

}  // namespace roundel::detail
