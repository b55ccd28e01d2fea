#pragma once

#include <string>
#include <string_view>

// roundel.run() passes a directory in an environment variable. The launcher reads "payload" from
// it. It writes "result.RANK" for each rank, "usage_error" for a bad argument, or "root_cause" if
// the job fails.
namespace roundel::launcher {

/// Empty unless roundel.run() is the caller.
std::string payload_from_caller();

/// Adds to one of the files. Returns false if there is no such caller, or the file is not written.
bool write_for_caller(const std::string& name, std::string_view bytes);

}  // namespace roundel::launcher
