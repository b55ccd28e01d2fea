#pragma once

#include <array>

#include "sparse/kernels.hpp"

namespace roundel::sparse::detail {

/// Collects moves, so that the kernel can fetch ahead. They are done in order, by its end.
class Mover {
 public:
  explicit Mover(std::size_t width) : width_(width) {}
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover() { flush(); }

  void operator()(float* to, const float* from, float factor = 1, bool adds = false) {
    moves_[count_++] = {to, from, factor, adds};
    if (count_ == moves_.size()) flush();
  }

 private:
  void flush() {
    kernels().move(moves_.data(), count_, width_);
    count_ = 0;
  }

  std::size_t width_;
  std::size_t count_ = 0;
  std::array<Move, 512> moves_;
};

}  // namespace roundel::sparse::detail
