#include "engine/monitor/timeline.hpp"

#include <algorithm>
#include <iterator>

#include <boost/algorithm/string/case_conv.hpp>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

constexpr int kOverview = 0;
/// If names never repeat, the table would grow without bound. A name that was dropped from it gets
/// a second process in the trace.
constexpr std::size_t kMaxProcesses = 100'000;

/// Trace viewers expect ids as in Linux: no two threads or processes share a number.
int tid_of(int pid, int rank) { return pid + 1 + rank; }

std::string capitals(Collective collective) {
  return boost::to_upper_copy(std::string(to_string(collective)), std::locale::classic());
}

std::string label(const OpInfo& op_info) {
  return json_string(describe_operation(op_info.collective, op_info.key));
}

/// Unnamed operations share titles: the first that is free among noname, noname.2 and so on.
std::string title_of(const OpInfo& op_info, const std::set<std::string>& taken) {
  const std::string_view name = name_of(op_info.key);
  const std::string_view scope = scope_of(op_info.key);
  const std::string among =
      scope.empty() ? "" : fmt::format(" ({})", describe_ranks(members_of(scope, 0)));
  const std::string_view kind = to_string(op_info.collective);
  if (name == kJoinKey) return std::string(kind);
  if (serial_of(name).empty()) return fmt::format("{}.{}{}", kind, name, among);
  std::string title = fmt::format("{}.noname{}", kind, among);
  // Starting at the count avoids a quadratic search in a burst of thousands of operations.
  for (std::size_t number = taken.size() + 1; taken.contains(title); ++number) {
    title = fmt::format("{}.noname.{}{}", kind, number, among);
  }
  return title;
}

}  // namespace

Timeline::Timeline(const std::string& path, int size)
    : file_(path), next_pid_(size + 1), ranks_(size) {
  const auto epoch =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  add_metadata("process_name", kOverview, 0,
               fmt::format(R"("name":"all ranks","start_time_since_epoch_in_micros":{})", epoch));
  for (int rank = 0; rank < size; ++rank) {
    add_metadata("thread_name", kOverview, rank, fmt::format(R"("name":"rank {}")", rank));
  }
  file_.flush();
}

void Timeline::write(const Trace& trace) {
  for (const Event& event : trace.events) write(trace.rank, event);
  file_.flush();
}

void Timeline::write(int rank, const Event& event) {
  const std::string kind = capitals(event.op_info.collective);
  switch (event.kind) {
    case Event::Kind::Submitted: return open_row(rank, event);
    case Event::Kind::Ran: {
      const int pid = close_row(rank, event);
      const std::string last = fmt::format(R"(,"args":{{"last_rank":{}}})", event.peer);
      add('E', pid, rank, event.begin, "NEGOTIATE_" + kind, last);
      return add_span(pid, rank, event, kind,
                      fmt::format(R"("tensors":{},"bytes":{})", event.count, event.bytes));
    }
    case Event::Kind::Failed:
      return add('E', close_row(rank, event), rank, event.end, "NEGOTIATE_" + kind,
                 fmt::format(R"(,"args":{{"error":{}}})", json_string(event.error)));
    case Event::Kind::Waited:
      return add_span(kOverview, rank, event, fmt::format("waiting for rank {}", event.peer),
                      R"("operation":)" + label(event.op_info));
    case Event::Kind::RanBatch:
      return add_span(kOverview, rank, event, kind,
                      fmt::format(R"("operations":{},"bytes":{})", event.count, event.bytes));
  }
}

void Timeline::open_row(int rank, const Event& event) {
  Rank& state = ranks_[rank];
  const std::string title = title_of(event.op_info, state.titles);
  const int pid = pid_of(title, rank);
  state.titles.insert(title);
  state.by_key[event.op_info.key] = {title, pid};
  add('B', pid, rank, event.begin, "NEGOTIATE_" + capitals(event.op_info.collective),
      fmt::format(R"(,"args":{{"operation":{}}})", label(event.op_info)));
}

int Timeline::close_row(int rank, const Event& event) {
  Rank& state = ranks_[rank];
  // Its submission may have gone to an earlier timeline.
  if (!state.by_key.contains(event.op_info.key)) open_row(rank, event);
  const auto row = state.by_key.extract(event.op_info.key);
  state.titles.erase(row.mapped().title);
  return row.mapped().pid;
}

int Timeline::pid_of(const std::string& title, int rank) {
  if (processes_.size() == kMaxProcesses) processes_.clear();
  const auto [entry, is_new] = processes_.try_emplace(title);
  Process& process = entry->second;
  if (is_new) {
    process = {next_pid_, std::vector<bool>(ranks_.size())};
    next_pid_ += static_cast<int>(ranks_.size()) + 1;
    add_metadata("process_name", process.pid, rank, R"("name":)" + json_string(title));
  }
  if (!process.named_ranks[rank]) {
    process.named_ranks[rank] = true;
    add_metadata("thread_name", process.pid, rank, fmt::format(R"("name":"rank {}")", rank));
  }
  return process.pid;
}

void Timeline::add_metadata(std::string_view kind, int pid, int rank, std::string_view args) {
  fmt::format_to(std::back_inserter(file_.next_element()),
                 R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{{}}}}})", kind, pid,
                 tid_of(pid, rank), args);
}

void Timeline::add(char phase, int pid, int rank, Time time, std::string_view name,
                   std::string_view more) {
  const std::chrono::duration<double, std::micro> since_start = std::max(time, start_) - start_;
  fmt::format_to(std::back_inserter(file_.next_element()),
                 R"({{"ph":"{}","name":"{}","pid":{},"tid":{},"ts":{:.3f}{}}})", phase, name, pid,
                 tid_of(pid, rank), since_start.count(), more);
}

void Timeline::add_span(int pid, int rank, const Event& event, std::string_view name,
                        std::string_view args) {
  add('B', pid, rank, event.begin, name, fmt::format(R"(,"args":{{{}}})", args));
  add('E', pid, rank, event.end, name);
}

}  // namespace roundel::detail
