#pragma once

#include <utility>

#include "roundel/sparse/context.hpp"

namespace roundel::sparse::detail {

/// Leads from the public handles to their states, and back.
struct Access {
  static const auto& state(const auto& handle) { return handle.state_; }
  template <class Handle>
  static Handle handle(auto state) {
    return Handle(std::move(state));
  }
};

}  // namespace roundel::sparse::detail
