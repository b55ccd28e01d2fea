#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "engine/monitor/trace_file.hpp"
#include "protocol/messages.hpp"

namespace roundel::detail {

/// Runs on rank 0. Writes all ranks' events as a Chrome trace.
///
/// Process 0 is an overview of what each rank waited for and ran. Each name has a process after
/// that, as in Horovod. In both, a rank is a thread.
class Timeline {
 public:
  /// Throws an Error if the file cannot be written, as write() does.
  Timeline(const std::string& path, int size);

  void write(const Trace& trace);

 private:
  struct Process {
    int pid;
    std::vector<bool> named_ranks;
  };

  /// Where an operation in flight is drawn.
  struct Row {
    std::string title;
    int pid;
  };

  /// What is in flight on one rank.
  struct Rank {
    std::map<std::string, Row> by_key;
    std::set<std::string> titles;
  };

  void write(int rank, const Event& event);
  void open_row(int rank, const Event& event);
  int close_row(int rank, const Event& event);
  int pid_of(const std::string& title, int rank);
  void add_metadata(std::string_view kind, int pid, int rank, std::string_view args);
  void add(char phase, int pid, int rank, Time time, std::string_view name,
           std::string_view more = "");
  void add_span(int pid, int rank, const Event& event, std::string_view name,
                std::string_view args);

  TraceFile file_;
  Time start_ = steady_time();
  std::map<std::string, Process> processes_;
  int next_pid_;
  std::vector<Rank> ranks_;
};

}  // namespace roundel::detail
