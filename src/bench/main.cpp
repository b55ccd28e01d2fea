#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

#include "bench/hosts.hpp"
#include "bench/measure.hpp"
#include "bench/options.hpp"
#include "bench/report.hpp"
#include "roundel/roundel.hpp"
#include "transport/mpi/mpi_start.hpp"
#include "util/fail.hpp"

namespace {

using namespace roundel::bench;
using roundel::detail::mpi;

/// Opens the output file on rank 0, and throws on all ranks if that fails.
std::ofstream open_output(const std::string& path, int rank) {
  std::ofstream file;
  if (rank == 0) file.open(path);
  int error = file.fail() ? errno : 0;
  mpi().bcast(&error, 1, roundel::DType::Int32, 0, mpi().world());
  if (error != 0) {
    roundel::detail::refuse("--output '{}' cannot be written: {}", path,
                            std::generic_category().message(error));
  }
  return file;
}

/// Returns the number of wrong results.
std::int64_t sweep(const Options& options, std::ostream& out) {
  const roundel::Engine engine = roundel::init();
  Report report(out, options, engine.size(), find_hosts());
  std::int64_t wrong = 0;
  for (const Collective collective : options.collectives) {
    std::optional<std::size_t> last_elements;
    for (const std::size_t bytes : options.sizes) {
      const Problem problem(collective, bytes / size_of(options.dtype), engine.size());
      // Rounding can make sizes equal, and a barrier has only one.
      if (last_elements == problem.elements) continue;
      last_elements = problem.elements;
      const Row row = measure(engine, options, problem);
      report.add(row);
      for (const Timing& timing : row.timings) wrong += timing.wrong;
    }
  }
  report.finish();
  return wrong;
}

int print_error(std::string_view problem, int status) {
  std::cerr << fmt::format("roundel-bench: {}\n", problem);
  return status;
}

/// Returns the exit status. Throws only errors that the other ranks may not have hit.
int run(int argc, char** argv, int rank) {
  std::ostream silence(nullptr);
  std::optional<Options> options;
  std::ofstream file;
  try {
    options = parse_options(argc, argv, rank == 0 ? std::cout : silence);
    if (!options) return 0;
    if (options->output) file = open_output(*options->output, rank);
  } catch (const roundel::Error& error) {
    return rank == 0 ? print_error(error.what(), 2) : 2;
  }

  std::ostream& out = options->output ? file : std::cout;
  const std::int64_t wrong = sweep(*options, rank == 0 ? out : silence);
  if (rank != 0) return 0;
  if (!out.flush()) return print_error("the report could not be written in full", 1);
  return wrong == 0 ? 0 : print_error(fmt::format("wrong results: {}", wrong), 1);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    // The benchmark owns MPI, so that MPI's collectives run as they would in any other program.
    roundel::detail::init_mpi(roundel::detail::Config::from_environment());
    const int status = run(argc, argv, mpi().rank(mpi().world()));
    // MPICH stops locking as MPI_Finalize begins, so no other thread may be inside MPI by then.
    roundel::shutdown();
    mpi().finalize();
    return status;
  } catch (const std::exception& error) {
    return print_error(error.what(), 1);  // MPI_Finalize could hang.
  }
}
