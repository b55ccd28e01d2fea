#pragma once

#include <stdexcept>
#include <string>

#include "roundel/export.h"

namespace roundel {

/// Later releases may add codes. The values equal those of `roundel_status`.
enum class ErrorCode {
  InvalidArgument = 1,  ///< Refused on this rank; nothing was submitted.
  NotInitialized = 2,   ///< Before init(), or after shutdown().
  DuplicateName = 3,    ///< Refused on this rank; the earlier operation goes on.
  Mismatch = 4,         ///< Ranks disagree. All get this error, and the engine stays usable.
  Shutdown = 5,         ///< A rank has shut down, failed or gone, so no operation can complete.
  OutOfMemory = 6,
  System = 7,   ///< MPI or the operating system failed.
  Stalled = 8,  ///< The ranks wait for operations that cannot match, so the engines have ended.
};

/// What the API throws. what() gives the cause as text.
class ROUNDEL_API Error : public std::runtime_error {
 public:
  /// @param code The kind of failure.
  /// @param message The text that what() returns.
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  /// @return The kind of failure.
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace roundel
