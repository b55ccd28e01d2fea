#pragma once

#include <functional>
#include <memory>

#include "transport/transport.hpp"
#include "util/fail.hpp"

namespace roundel::test {

class FaultyTransport final : public detail::Transport {
 public:
  enum class Fault { None, CannotMapMemory, CannotSend, CutOff };

  /// `fault` is asked at each call.
  FaultyTransport(std::unique_ptr<Transport> inner, std::function<Fault()> fault)
      : inner_(std::move(inner)), fault_(std::move(fault)) {}

  Mappings share(const std::shared_ptr<detail::SharedMemory>& mine) override {
    Mappings mappings = inner_->share(mine);
    if (fault_() == Fault::CannotMapMemory) {
      mappings.memories.front() = nullptr;
      mappings.problem = "no access";
    }
    return mappings;
  }
  Transfer send(int peer, std::span<const std::byte> bytes) override {
    if (fault_() == Fault::CannotSend) detail::fail(ErrorCode::System, "the cable melted");
    return inner_->send(peer, bytes);
  }
  void post(int peer, std::string_view message) override {
    if (fault_() != Fault::CutOff) inner_->post(peer, message);
  }
  bool fetch(int& peer, std::string& message) override {
    return fault_() != Fault::CutOff && inner_->fetch(peer, message);
  }

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] const detail::Layout& placement() const override { return inner_->placement(); }
  [[nodiscard]] bool takes_threads() const override { return true; }
  std::int64_t minimum(std::int64_t mine) override { return inner_->minimum(mine); }
  Transfer receive(int peer, std::span<std::byte> to) override { return inner_->receive(peer, to); }
  bool test(Transfer transfer) override { return inner_->test(transfer); }
  void abandon(std::shared_ptr<void> memory) override { inner_->abandon(std::move(memory)); }
  bool flushed() override { return inner_->flushed(); }

 private:
  std::unique_ptr<Transport> inner_;
  std::function<Fault()> fault_;
};

}  // namespace roundel::test
