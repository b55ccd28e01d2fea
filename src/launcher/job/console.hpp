#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "launcher/cli/options.hpp"

namespace roundel::launcher {

enum class Stream { Stdout, Stderr };

/// Merges the ranks' output into this process's, line by line, and keeps each rank's in files.
class Console {
 public:
  /// The rank number that stands for the output of mpiexec and ssh.
  static constexpr int kLauncher = -1;

  /// A blocked write gives up when the descriptor `interrupt` becomes readable.
  Console(OutputOptions options, int interrupt);

  /// Truncates the output files of the ranks that are new in this job.
  void prepare_files(int ranks);
  void write(int rank, Stream stream, std::string_view text, Time now);
  /// Shows the unfinished lines that have waited for a moment, such as prompts and progress bars.
  void show_unfinished(Time now);
  /// Writes a line of roundelrun's own, after all pending output.
  void say(std::string_view line);

  /// Whether the output's reader has closed the pipe, as `head` does.
  [[nodiscard]] bool is_abandoned() const { return abandoned_; }
  /// From now on, output that nobody reads is dropped.
  void stop_waiting() { drops_output_ = true; }

 private:
  using Source = std::pair<int, Stream>;

  struct PartialLine {
    std::string text;
    Time since;
  };

  struct Sink {
    int descriptor;
    /// The source whose line is unfinished on this stream.
    std::optional<Source> source{};
    bool after_return = false;
    bool stuck = false;
  };

  [[nodiscard]] std::string prefix_for(Source source) const;
  [[nodiscard]] std::string path_for(Source source) const;
  void save(Source source, std::string_view text);
  void show(Source source, std::string_view text);
  /// Does not touch `partial_lines_`, so it is safe to call while those lines are being shown.
  void say_at_once(std::string_view line);
  void put(Sink& sink, std::string_view bytes);

  OutputOptions options_;
  int interrupt_;
  int prepared_ = 0;
  std::array<Sink, 2> sinks_{{{1}, {2}}};
  /// Both streams lead to one terminal or file, and so share its last line.
  bool merged_;
  std::map<Source, PartialLine> partial_lines_;
  bool abandoned_ = false;
  bool drops_output_ = false;
  bool warned_of_output_ = false;
  bool warned_of_files_ = false;
};

}  // namespace roundel::launcher
