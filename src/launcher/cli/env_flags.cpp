#include "launcher/cli/env_flags.hpp"

#include <array>
#include <cmath>

#include <boost/algorithm/string/case_conv.hpp>

#include "launcher/cli/parse.hpp"
#include "util/byte_count.hpp"
#include "util/config.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using enum EnvFlag::Kind;

// clang-format off
constexpr auto kEnvFlags = std::to_array<EnvFlag>({
    {"start-timeout", "", "START_TIMEOUT", Seconds},
    {"elastic-timeout", "", "ELASTIC_TIMEOUT", Seconds},
    {"fusion-threshold-mb", "params.fusion_threshold_mb", "FUSION_THRESHOLD", Mebibytes},
    {"timeline-filename", "timeline.filename", "TIMELINE", Text},
    {"stall-check", "stall_check.enabled", "STALL_CHECK_DISABLE", InvertedSwitch},
    {"stall-check-warning-time-seconds", "stall_check.warning_time_seconds",
     "STALL_CHECK_TIME_SECONDS", Seconds},
    {"stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds",
     "STALL_SHUTDOWN_TIME_SECONDS", Seconds},
    {"log-level", "logging.level", "LOG_LEVEL", Level},
    {"log-with-timestamp", "logging.with_timestamp", "LOG_HIDE_TIME", InvertedSwitch},
    {"log-without-timestamp", "", "LOG_HIDE_TIME", Switch},
    {"log-hide-timestamp", "logging.hide_timestamp", "LOG_HIDE_TIME", Switch},

    // The engine reads none of these.
    {"cycle-time-ms", "params.cycle_time_ms", "CYCLE_TIME", Number},
    {"cache-capacity", "params.cache_capacity", "CACHE_CAPACITY", Count},
    {"hierarchical-allreduce", "params.hierarchical_allreduce", "HIERARCHICAL_ALLREDUCE", Switch},
    {"hierarchical-allgather", "params.hierarchical_allgather", "HIERARCHICAL_ALLGATHER", Switch},
    {"torus-allreduce", "params.torus_allreduce", "TORUS_ALLREDUCE", Switch},
    {"autotune", "autotune.enabled", "AUTOTUNE", Switch},
    {"autotune-log-file", "autotune.log_file", "AUTOTUNE_LOG", Text},
    {"autotune-warmup-samples", "autotune.warmup_samples", "AUTOTUNE_WARMUP_SAMPLES", Count},
    {"autotune-steps-per-sample", "autotune.steps_per_sample", "AUTOTUNE_STEPS_PER_SAMPLE", Count},
    {"autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples",
     "AUTOTUNE_BAYES_OPT_MAX_SAMPLES", Count},
    {"autotune-gaussian-process-noise", "autotune.gaussian_process_noise",
     "AUTOTUNE_GAUSSIAN_PROCESS_NOISE", Number},
    {"timeline-mark-cycles", "timeline.mark_cycles", "TIMELINE_MARK_CYCLES", Switch},
    {"mpi-threads-disable", "library_options.mpi_threads_disable", "MPI_THREADS_DISABLE", Switch},
    {"num-nccl-streams", "library_options.num_nccl_streams", "NUM_NCCL_STREAMS", Count},
    {"thread-affinity", "library_options.thread_affinity", "THREAD_AFFINITY", Text},
    {"gloo-timeout-seconds", "library_options.gloo_timeout_seconds", "GLOO_TIMEOUT_SECONDS", Number},
});
// clang-format on

constexpr double kLargest = 1e9;

}  // namespace

std::span<const EnvFlag> env_flags() { return kEnvFlags; }

std::string EnvFlag::value_for(std::string_view subject, const std::string& text) const {
  const auto require = [&](bool holds, std::string_view expected) {
    if (!holds) detail::refuse("{} must be {}, not {}", subject, expected, in_quotes(text));
  };
  if (kind == Text) return text;
  if (kind == Level) {
    require(detail::parse_log_level(text).has_value(), detail::kLogLevelNames);
    return boost::to_lower_copy(text);
  }
  if (is_switch()) {
    const std::optional<bool> on = detail::parse_switch(text);
    require(on.has_value(), "true or false");
    return on == (kind == Switch) ? "1" : "0";
  }
  const double number = parse_number<double>(text).value_or(-1);
  require(number >= 0 && number <= kLargest, "a number from 0 to 1e9");
  if (kind == Count) require(number == std::floor(number), "a whole number");
  if (kind == Seconds) require(number == 0 || number >= 0.1, "seconds from 0.1 up, or 0 for never");
  if (kind == Mebibytes) return fmt::to_string(std::llround(number * detail::kMiB));
  return fmt::to_string(number);
}

}  // namespace roundel::launcher
