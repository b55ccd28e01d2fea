#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device.hpp"
#include "roundel/roundel.h"
#include "tensorflow_api.hpp"

namespace roundel::tensorflow {

/// A reference to one of TensorFlow's tensors, which keeps its memory alive.
class TensorRef {
 public:
  explicit TensorRef(Tensor* owned);

  static TensorRef to_input(Context* context, int index);
  /// An output shaped like an input. It takes that input's memory if nothing else refers to it.
  static TensorRef to_output_like(Context* context, int input, int output, bool& forwarded);
  /// Shares the memory of `view`, which `owner` keeps alive.
  static TensorRef sharing(const roundel_tensor& view, std::shared_ptr<void> owner);
  static TensorRef to_int32s(std::span<const std::int64_t> values, bool scalar = false);

  /// Valid while this lives. Throws for a dtype that the engine lacks.
  [[nodiscard]] roundel_tensor view(const KernelDevice& device = {}) const;
  template <class T>
  [[nodiscard]] std::span<const T> elements() const {
    return {static_cast<const T*>(api().data(tensor_.get())),
            api().bytes(tensor_.get()) / sizeof(T)};
  }
  void make_output(Context* context, int index) const;

 private:
  std::unique_ptr<Tensor, void (*)(Tensor*)> tensor_;
  std::vector<std::int64_t> shape_;
};

/// Makes the values an output of int32s, in the device's memory. Any thread may call it.
void output_int32s(Context* context, int index, std::span<const std::int64_t> values,
                   const KernelDevice& device);

}  // namespace roundel::tensorflow
