#include "engine/outputs.hpp"

#include "engine/tensor_checks.hpp"
#include "protocol/describe.hpp"
#include "util/fail.hpp"

namespace roundel::detail {

void fail_on_this_rank(Operation& operation, const Error& error) {
  const std::string name = describe_operation(operation.action().collective, operation.key);
  operation.error.emplace(error.code(), fmt::format("{}: {}", name, error.what()));
}

std::byte* prepare_output(Operation& operation, std::size_t index, std::int64_t rows,
                          std::size_t own_offset) {
  if (operation.error) return nullptr;
  Tensor& output = operation.outputs[index];
  std::int64_t& room = output.shape.front();
  try {
    if (operation.allocates_outputs) {
      room = rows;
      output = operation.allocate(output.dtype, output.shape);
      return static_cast<std::byte*>(output.data);
    }
    if (room > rows && name_of(operation.key).starts_with(kMessagePrefix)) room = rows;
    if (room != rows) {
      std::vector<std::int64_t> shape = output.shape;
      shape.front() = rows;
      require_type(output, output.dtype, shape);
    }
    const Operation::Input& input = operation.inputs[index];
    require_apart_or_at({static_cast<const std::byte*>(output.data),
                         rows * operation.signature.tensors[index].bytes()},
                        {input.data, input.bytes}, own_offset);
    return static_cast<std::byte*>(output.data);
  } catch (const Error& error) {
    fail_on_this_rank(operation, error);
    return nullptr;
  }
}

}  // namespace roundel::detail
