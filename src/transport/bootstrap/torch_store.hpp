#pragma once

#include <cstdint>

#include "os/socket.hpp"
#include "transport/bootstrap/pmi_protocol.hpp"

namespace roundel::detail {

/// A client of the TCPStore of PyTorch 2.2 or later, which needs no PyTorch. Its methods throw an
/// Error if the store has gone.
class TorchStore final : public KeyValueStore {
 public:
  TorchStore(const std::string& host, int port);

  /// All later keys lie in this folder, beside PyTorch's own keys.
  void enter(const std::string& folder) { folder_ = folder; }

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  void append(const std::string& key, const std::string& value);
  /// Returns the new value of a counter that starts at zero.
  std::int64_t add(const std::string& key, std::int64_t amount);

 private:
  [[nodiscard]] std::string encode_key(const std::string& key) const;
  std::int64_t receive_number();

  Connection connection_;
  std::string folder_;
  Time time_to_answer_ = std::chrono::seconds(30);
};

}  // namespace roundel::detail
