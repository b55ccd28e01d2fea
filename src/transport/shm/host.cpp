#include "transport/shm/host.hpp"

#include <algorithm>
#include <bit>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

// A rank maps the staging buffers of its whole host, and all of them count towards its resident
// memory.
std::size_t staging_size_for(const Layout& layout) {
  return std::clamp(std::bit_floor(32 * kMiB / layout.largest_host()), 128 * kKiB, 4 * kMiB);
}

bool complete(const Bootstrap::Mappings& mappings) {
  return std::find(mappings.memories.begin(), mappings.memories.end(), nullptr) ==
         mappings.memories.end();
}

}  // namespace

Host::Host(Bootstrap& bootstrap, const Config& config, const Log& log)
    : layout_(bootstrap.placement()),
      rank_(bootstrap.rank()),
      staging_size_(staging_size_for(layout_)) {
  if (layout_.largest_host() > 1 && bootstrap.everyone(config.shared_memory) &&
      share_segments(bootstrap, log)) {
    local_rank_ = layout_.local_rank(rank_);
  } else {
    layout_ = Layout::scattered(layout_.size());
    segments_ = {SharedMemory::create_private(sizeof(Segment) + staging_size_)};
  }
  if (spans_hosts() && !bootstrap.everyone(bootstrap.takes_threads())) {
    fail(ErrorCode::System,
         "across hosts, or without shared memory, Roundel needs MPI_THREAD_MULTIPLE, but MPI was "
         "started with less: ask MPI_Init_thread for it, or let Roundel start MPI");
  }
  // Network latency makes this first estimate slightly low. Heartbeats refine it.
  const Time on_rank_0(bootstrap.minimum((rank_ == 0 ? steady_time() : Time::max()).count()));
  if (local_rank_ == 0 && rank_ != 0) set_clock_offset(on_rank_0 - steady_time());
  share_arenas(bootstrap, config);
}

bool Host::share_segments(Bootstrap& bootstrap, const Log& log) {
  std::shared_ptr<SharedMemory> mine;
  std::string problem;
  try {
    mine = SharedMemory::create("roundel-slots", sizeof(Segment) + staging_size_);
    mine->commit(0, mine->size());
  } catch (const Error& error) {
    mine = nullptr;
    problem = error.what();
  }
  Bootstrap::Mappings mappings = bootstrap.share(mine);
  if (problem.empty()) problem = mappings.problem;
  if (!problem.empty()) {
    log.warning(problem + "; MPI will carry all data, which is slower than shared memory");
  }
  const bool usable = bootstrap.everyone(complete(mappings));
  segments_ = std::move(mappings.memories);
  return usable;
}

void Host::share_arenas(Bootstrap& bootstrap, const Config& config) {
  const auto neighbours = static_cast<int>(bootstrap.placement().ranks_beside(rank_).size());
  const std::size_t size = config.arena_size.value_or(default_arena_size(neighbours));
  std::shared_ptr<SharedMemory> mine;
  try {
    if (size > 0) mine = SharedMemory::create("roundel-arena", size);
  } catch (const Error& error) {
    arena_problem_ = error.what();
  }

  if (layout_.largest_host() == 1) {
    arenas_ = {mine};
  } else {
    Bootstrap::Mappings mappings = bootstrap.share(mine);
    if (arena_problem_.empty()) arena_problem_ = mappings.problem;
    if (!bootstrap.everyone(complete(mappings))) mine = nullptr;
    if (mine) arenas_ = std::move(mappings.memories);
  }

  if (mine) {
    arena_ = std::make_shared<Arena>(mine);
  } else if (arena_problem_.empty() && config.arena_size != 0) {
    arena_problem_ = size == 0 ? "the process's limits (ulimit -f, -v) leave no room for one"
                               : "another rank could not set up its own";
  }
}

}  // namespace roundel::detail
