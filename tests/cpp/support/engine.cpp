#include "support/engine.hpp"

#include <algorithm>
#include <mutex>

#include "util/config.hpp"
#include "util/heap.hpp"

namespace roundel::test {
namespace {

/// 0 for a tensor that the engine is to refuse.
std::size_t bytes_to_copy(const Tensor& tensor) {
  try {
    return tensor.data == nullptr ? 0 : byte_size(tensor);
  } catch (const Error&) {
    return 0;
  }
}

std::vector<Tensor*> all_of(Engine::Tensors& inputs, Engine::Tensors& outputs) {
  std::vector<Tensor*> tensors;
  for (Engine::Tensors* some : {&inputs, &outputs}) {
    for (Tensor& tensor : *some) tensors.push_back(&tensor);
  }
  return tensors;
}

}  // namespace

class Mirror {
 public:
  Mirror(std::shared_ptr<Accelerator> accelerator, std::vector<Tensor*> tensors)
      : accelerator_(std::move(accelerator)), device_(accelerator_->next_device()) {
    for (Tensor* tensor : tensors) {
      owners_.push_back(tensor->owner);
      if (tensor->device.type == DeviceType::Cpu) tensor->device = device_;
    }
    std::erase_if(tensors, [](const Tensor* tensor) { return bytes_to_copy(*tensor) == 0; });
    std::sort(tensors.begin(), tensors.end(),
              [](const Tensor* left, const Tensor* right) { return left->data < right->data; });
    for (const Tensor* tensor : tensors) {
      auto* const start = static_cast<std::byte*>(tensor->data);
      if (copies_.empty() || copies_.back().end < start) copies_.push_back({start, start});
      copies_.back().end = std::max(copies_.back().end, start + byte_size(*tensor));
    }
    auto tensor = tensors.begin();
    for (auto& [start, end, copy] : copies_) {
      copy = accelerator_->upload(start, end - start, device_.stream);
      for (; tensor != tensors.end() && (*tensor)->data < end; ++tensor) {
        (*tensor)->data = static_cast<std::byte*>(copy.get()) +
                          (static_cast<std::byte*>((*tensor)->data) - start);
        (*tensor)->owner = copy;
      }
    }
  }

  /// Inputs come back as well, and after an error too, so that tests see what was touched.
  std::span<const Tensor> collect(const roundel::Work& work) {
    std::call_once(collected_, [&] {
      try {
        for (const Tensor& output : work.wait_all()) outputs_.push_back(on_host(output));
      } catch (const Error&) {
        error_ = std::current_exception();
      }
      for (const auto& [start, end, copy] : copies_)
        accelerator_->download(start, copy.get(), end - start, device_.stream);
    });
    if (error_) std::rethrow_exception(error_);
    return outputs_;
  }

 private:
  struct Copy {
    std::byte* start;
    std::byte* end;
    std::shared_ptr<void> copy{};
  };

  [[nodiscard]] Tensor on_host(const Tensor& output) const {
    Tensor tensor = detail::tensor_on_heap(output.dtype, output.shape);
    accelerator_->download(tensor.data, output.data, byte_size(output), device_.stream);
    return tensor;
  }

  std::shared_ptr<Accelerator> accelerator_;
  Device device_;
  std::vector<std::shared_ptr<void>> owners_;
  std::vector<Copy> copies_;
  std::once_flag collected_;
  std::vector<Tensor> outputs_;
  std::exception_ptr error_;
};

const Tensor& Work::wait() const {
  return mirror_ && !wait_all().empty() ? wait_all().front() : roundel::Work::wait();
}

std::span<const Tensor> Work::wait_all() const {
  return mirror_ ? mirror_->collect(*this) : roundel::Work::wait_all();
}

bool Engine::sums_in_order() const {
  return !on_device() || detail::Config::from_environment().reproducible;
}

Work Engine::mirrored(const std::vector<Tensor*>& tensors,
                      const std::function<roundel::Work()>& submit) const {
  auto mirror = on_device() ? std::make_shared<Mirror>(accelerator_, tensors) : nullptr;
  return {submit(), std::move(mirror)};
}

Work Engine::allreduce(Tensor tensor, AllreduceOptions options) const {
  return mirrored({&tensor}, [&] { return plain().allreduce(tensor, options); });
}

Work Engine::allreduce(Tensor input, Tensor output, AllreduceOptions options) const {
  return mirrored({&input, &output}, [&] { return plain().allreduce(input, output, options); });
}

Work Engine::grouped_allreduce(Tensors inputs, Tensors outputs, AllreduceOptions options) const {
  return mirrored(all_of(inputs, outputs),
                  [&] { return plain().grouped_allreduce(inputs, outputs, options); });
}

Work Engine::broadcast(Tensor tensor, BroadcastOptions options) const {
  return mirrored({&tensor}, [&] { return plain().broadcast(tensor, options); });
}

Work Engine::broadcast(Tensor input, Tensor output, BroadcastOptions options) const {
  return mirrored({&input, &output}, [&] { return plain().broadcast(input, output, options); });
}

Work Engine::grouped_broadcast(Tensors inputs, Tensors outputs, BroadcastOptions options) const {
  return mirrored(all_of(inputs, outputs),
                  [&] { return plain().grouped_broadcast(inputs, outputs, options); });
}

Work Engine::allgather(Tensor input, AllgatherOptions options) const {
  return mirrored({&input}, [&] { return plain().allgather(input, options); });
}

Work Engine::allgather(Tensor input, Tensor output, AllgatherOptions options) const {
  return mirrored({&input, &output}, [&] { return plain().allgather(input, output, options); });
}

Work Engine::grouped_allgather(Tensors inputs, Tensors outputs, AllgatherOptions options) const {
  return mirrored(all_of(inputs, outputs),
                  [&] { return plain().grouped_allgather(inputs, outputs, options); });
}

Work Engine::alltoall(Tensor input, AlltoallOptions options) const {
  return mirrored({&input}, [&] { return plain().alltoall(input, options); });
}

Work Engine::alltoall(Tensor input, Tensor output, AlltoallOptions options) const {
  return mirrored({&input, &output}, [&] { return plain().alltoall(input, output, options); });
}

Work Engine::reducescatter(Tensor input, ReducescatterOptions options) const {
  return mirrored({&input}, [&] { return plain().reducescatter(input, options); });
}

Work Engine::reducescatter(Tensor input, Tensor output, ReducescatterOptions options) const {
  return mirrored({&input, &output}, [&] { return plain().reducescatter(input, output, options); });
}

Work Engine::grouped_reducescatter(Tensors inputs, Tensors outputs,
                                   ReducescatterOptions options) const {
  return mirrored(all_of(inputs, outputs),
                  [&] { return plain().grouped_reducescatter(inputs, outputs, options); });
}

}  // namespace roundel::test
