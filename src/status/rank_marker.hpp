// A rank keeps an unnamed file open, which its descendants find through /proc. Unlike an
// environment variable, the file is visible to processes that started before the rank's init(), and
// can change later.
#pragma once

#include <sys/types.h>

#include <string>

namespace roundel::detail {

constexpr const char* kParentRankVariable = "ROUNDEL_INTERNAL_PARENT_RANK";

/// `announcement` is the value of kParentRankVariable.
void hold_rank_marker(const std::string& announcement);

/// Sets kParentRankVariable if a rank has started this process without it.
void find_parent_rank();

/// Tells this rank's descendants that it survives SIGTERM in order to save a checkpoint.
void mark_rank_as_preemptible();

/// Schedulers send SIGTERM to all of a job's processes, but a rank needs its workers to finish its
/// step. From now on this process ignores that signal while its rank is marked as preemptible,
/// unless it comes from the rank, this process, its parent or `launcher`.
void outlive_sigterm_with_parent_rank(pid_t launcher);

}  // namespace roundel::detail
