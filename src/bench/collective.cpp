#include "bench/collective.hpp"

#include <algorithm>

namespace roundel::bench {

std::string_view describe(Collective collective) {
  switch (collective) {
    case Collective::Allreduce: return "Sum in place; size = the tensor; busbw = algbw * 2(n-1)/n";
    case Collective::Broadcast: return "from rank 0 in place; size = the tensor; busbw = algbw";
    case Collective::Allgather: return "size = a rank's output; busbw = algbw * (n-1)/n";
    case Collective::Alltoall: return "size = a rank's input; busbw = algbw * (n-1)/n";
    case Collective::Reducescatter: return "Sum; size = a rank's input; busbw = algbw * (n-1)/n";
    default: return "wrong = ranks that left early";
  }
}

double bus_factor(Collective collective, int ranks) {
  if (collective == Collective::Broadcast) return 1;
  return (collective == Collective::Allreduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

Problem::Problem(Collective collective, std::size_t wanted, int ranks)
    : collective(collective), elements(wanted), ranks(ranks) {
  if (collective == Collective::Barrier) {
    elements = 0;
  } else if (!in_place()) {
    elements = std::max<std::size_t>(share(), 1) * ranks;
  }
}

bool Problem::in_place() const {
  return collective == Collective::Allreduce || collective == Collective::Broadcast;
}

std::size_t Problem::inputs() const {
  return collective == Collective::Allgather ? share() : elements;
}

std::size_t Problem::outputs() const {
  return collective == Collective::Reducescatter ? share() : elements;
}

}  // namespace roundel::bench
