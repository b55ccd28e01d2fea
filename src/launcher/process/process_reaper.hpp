#pragma once

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// A byte on a lifeline that only shows that its sender is there. Any other is a signal's number.
constexpr char kHeartbeat = 0;

struct Keeping {
  Words command;
  Inheritance inheritance;
  /// How long the lifeline may be silent; zero for ever.
  Time patience{};
  /// How long what is left may take to end by itself.
  Time respite{};
};

/// Runs the command until it ends or the lifeline does, and gives its status. Every process that
/// descends from this one has ended by then, in whatever session or group it was.
int keep(const Keeping& keeping, Descriptor lifeline);

}  // namespace roundel::launcher
