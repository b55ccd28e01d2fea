#include "tensors.hpp"

#include <algorithm>
#include <array>
#include <iterator>

#include "common/cuda_driver.hpp"

namespace roundel::tensorflow {
namespace {

/// TensorFlow's number for each of the engine's dtypes.
constexpr std::array kTypes{10, 6, 5, 3, 9, 4, 17, 22, 23, 19, 14, 1, 2, 8, 18};
static_assert(kTypes.size() == ROUNDEL_COMPLEX128 + 1);

}  // namespace

TensorRef::TensorRef(Tensor* owned) : tensor_(owned, api().delete_tensor) {
  if (owned == nullptr) throw std::bad_alloc();
  shape_.resize(api().rank(owned));
  for (int axis = 0; axis < std::ssize(shape_); ++axis) shape_[axis] = api().extent(owned, axis);
}

TensorRef TensorRef::to_input(Context* context, int index) {
  Tensor* tensor = nullptr;
  checked(api().get_input, context, index, &tensor);
  return TensorRef(tensor);
}

TensorRef TensorRef::to_output_like(Context* context, int input, int output, bool& forwarded) {
  // Drop our reference first: TensorFlow reuses the input only if nothing else refers to it.
  const std::vector<std::int64_t> shape = to_input(context, input).shape_;
  int source = -1;
  TensorRef result(checked(api().forward_or_allocate, context, &input, 1, output, shape.data(),
                           static_cast<int>(shape.size()), &source));
  forwarded = source >= 0;
  return result;
}

TensorRef TensorRef::sharing(const roundel_tensor& view, std::shared_ptr<void> owner) {
  const int type = kTypes.at(view.dtype);
  std::size_t bytes = api().size_of(type);
  for (const std::int64_t extent : std::span(view.shape, view.ndim)) bytes *= extent;
  if (bytes == 0) return TensorRef(api().allocate_tensor(type, view.shape, view.ndim, 0));
  const auto release = [](void*, std::size_t, void* held) {
    delete static_cast<std::shared_ptr<void>*>(held);
  };
  return TensorRef(api().new_tensor(type, view.shape, view.ndim, view.data, bytes, release,
                                    new std::shared_ptr<void>(std::move(owner))));
}

TensorRef TensorRef::to_int32s(std::span<const std::int64_t> values, bool scalar) {
  const std::int64_t count = std::ssize(values);
  TensorRef result(api().allocate_tensor(kTypes[ROUNDEL_INT32], &count, scalar ? 0 : 1,
                                         count * sizeof(std::int32_t)));
  std::copy(values.begin(), values.end(), static_cast<std::int32_t*>(result.view().data));
  return result;
}

roundel_tensor TensorRef::view(const KernelDevice& device) const {
  const auto* const type = std::find(kTypes.begin(), kTypes.end(), api().type(tensor_.get()));
  if (type == kTypes.end()) {
    throw Failure(Code::InvalidArgument, "collectives take only numbers and booleans");
  }
  return {api().data(tensor_.get()),
          shape_.data(),
          static_cast<std::int32_t>(shape_.size()),
          static_cast<std::int32_t>(type - kTypes.begin()),
          device.type,
          device.index};
}

void TensorRef::make_output(Context* context, int index) const {
  checked(api().set_output, context, index, tensor_.get());
}

void output_int32s(Context* context, int index, std::span<const std::int64_t> values,
                   const KernelDevice& device) {
  if (!device.is_gpu()) return TensorRef::to_int32s(values).make_output(context, index);
  const std::int64_t count = std::ssize(values);
  const TensorRef output(checked(api().allocate_output, context, index, kTypes[ROUNDEL_INT32],
                                 &count, 1, count * sizeof(std::int32_t)));
  const plugin::cuda::InContext in_context(device.cuda_context);
  auto* place = static_cast<std::int32_t*>(output.view().data);
  for (const std::int64_t value : values)
    plugin::cuda::set(place++, static_cast<std::int32_t>(value), device.stream);
}

}  // namespace roundel::tensorflow
