#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/config.hpp"
#include "engine/host_backend.hpp"
#include "engine/registry.hpp"
#include "protocol/negotiator.hpp"
#include "transport/channel.hpp"

namespace roundel::detail {

/// Joins the protocol to the transports: it votes for what was submitted, passes messages on, and
/// carries out the log. It never blocks, and one thread at a time may call it.
class Progress {
 public:
  Progress(Network& network, Host& host, Registry& registry, const Config& config);

  /// Does a bounded amount of work. Returns false if it found nothing to do.
  bool advance() noexcept;

  /// Asks all ranks to shut down.
  void leave();
  /// Gives up: fails every operation, and tells the other ranks as far as that is possible.
  void abort(ErrorCode code, const std::string& cause) noexcept;

  // Any thread may call these.
  /// Whether the engine has ended, and has no more duties to other ranks.
  [[nodiscard]] bool finished() const { return finished_; }
  /// Whether something may happen without the doorbell ringing.
  [[nodiscard]] bool must_poll() const {
    return channel_.uses_network() || (host_.spans_hosts() && !registry_.empty());
  }

 private:
  bool negotiate();
  void cast_votes();
  void send_messages();
  bool carry_out_log();
  bool carry_out(const Batch& batch);
  void close(const Closure& closure);
  void drop_running_batch();

  Host& host_;
  Registry& registry_;
  Tree tree_;
  Negotiator negotiator_;
  Channel channel_;
  HostBackend backend_;

  std::vector<Operation*> fresh_;
  /// The batch at the front of the log, once it has started.
  std::vector<Operation*> running_;
  std::optional<Task> task_;
  bool unsent_ = false;
  bool closed_ = false;
  std::atomic<bool> finished_{false};
};

}  // namespace roundel::detail
