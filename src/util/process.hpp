#pragma once

namespace roundel::detail {

/// Remembers the process that made it. A forked child has none of the parent's threads but shares
/// its memory mappings, so it must leave the engine and the arena alone.
class ForkDetector {
 public:
  ForkDetector();

  [[nodiscard]] bool forked() const noexcept;

 private:
  unsigned generation_;
};

}  // namespace roundel::detail
