#pragma once

#include <utility>

#include "roundel/sparse/context.hpp"

namespace roundel::sparse::detail {

/// Converts between the public handles and their internal states.
struct Access {
  static const auto& state(const auto& handle) { return handle.state_; }
  template <class Handle>
  static Handle handle(auto state) {
    return Handle(std::move(state));
  }
};

}  // namespace roundel::sparse::detail
