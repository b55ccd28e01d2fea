#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/runtime.hpp"
#include "support/engine.hpp"
#include "transport/network.hpp"
#include "util/config.hpp"

namespace roundel::test {

/// A job whose ranks are threads.
struct ThreadJob {
  using Transport = std::unique_ptr<detail::Transport>;

  std::vector<int> hosts;
  std::function<detail::Config(int rank)> config = [](int) { return detail::Config{}; };
  std::function<Transport(Transport)> wrap = [](Transport transport) { return transport; };

  /// No rank shuts down before all have returned from `body`.
  void run(const std::function<void(const Engine&, detail::Runtime&)>& body) const;
  void run(const std::function<void(const Engine&)>& body) const {
    run([&](const Engine& engine, detail::Runtime&) { body(engine); });
  }
};

}  // namespace roundel::test
