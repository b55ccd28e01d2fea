// Fits y = 3x - 1 by gradient descent, with the points split over the ranks.
//
//   roundelrun -np 2 ./fit_line

#include <array>
#include <cstdio>
#include <exception>

#include "roundel/roundel.hpp"

int main() try {
  constexpr int kPoints = 1000;
  const roundel::Engine engine = roundel::init();

  std::array<double, 2> line{};  // slope, intercept
  for (int step = 0; step < 500; ++step) {
    std::array<double, 2> gradient{};
    for (int point = engine.rank(); point < kPoints; point += engine.size()) {
      const double x = static_cast<double>(point) / kPoints;
      const double error = line[0] * x + line[1] - (3 * x - 1);
      gradient[0] += error * x / kPoints;
      gradient[1] += error / kPoints;
    }
    const roundel::Tensor tensor{gradient.data(), roundel::DType::Float64, {2}};
    engine.allreduce(tensor, {.name = "gradient", .op = roundel::ReduceOp::Sum}).wait();
    line[0] -= gradient[0];
    line[1] -= gradient[1];
  }

  if (engine.rank() == 0)
    std::printf("%d ranks: y = %.3fx %+.3f\n", engine.size(), line[0], line[1]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
