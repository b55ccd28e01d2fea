#include <iostream>

#include <mpi.h>

#include "bench/measure.hpp"
#include "bench/options.hpp"
#include "bench/report.hpp"
#include "roundel/roundel.hpp"

namespace {

using namespace roundel::bench;

int sweep(const Options& options, std::ostream& out) {
  const roundel::Engine engine = roundel::init();
  // Only rank 0 reports, and its cross size counts all hosts.
  Report report(out, options, engine.size(), engine.cross_size());
  bool correct = true;
  for (const std::size_t bytes : options.sizes) {
    const Row row = measure(engine, options, bytes);
    report.add(row);
    for (const Timing& timing : row.timings) correct &= timing.wrong == 0;
  }
  report.finish();
  return correct ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  // The benchmark owns MPI, so that MPI_Allreduce runs as it would in any other program.
  int level = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  std::ostream silence(nullptr);
  std::ostream& out = rank == 0 ? std::cout : silence;

  int status = 0;
  std::optional<Options> options;
  try {
    options = parse_options(argc, argv, out);
    if (options) status = sweep(*options, out);
  } catch (const std::exception& error) {
    if (options || rank == 0) std::cerr << "roundel-bench: " << error.what() << '\n';
    if (options) return 1;  // Other ranks may not have failed, so MPI_Finalize could hang.
    status = 2;
  }
  MPI_Finalize();
  return status;
}
