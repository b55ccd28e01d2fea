#pragma once

#include <string>
#include <string_view>

// roundel.run() names a directory in a variable. That holds "payload", and gets "result.RANK" from
// each rank, or "usage_error" for a bad argument, or "root_cause" for a job that has failed.
namespace roundel::launcher {

/// Empty unless roundel.run() is the caller.
std::string payload_from_caller();

/// Adds to one of the files. Returns false if there is no such caller, or the file is not written.
bool write_for_caller(const std::string& name, std::string_view bytes);

}  // namespace roundel::launcher
