// Compares tensors in host memory, to detect ranks whose copies have drifted apart.

#include <xxhash.h>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "device_memory.hpp"
#include "dlpack.hpp"
#include "kernels/copy.hpp"
#include "kernels/rounding.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"
#include "transport/mpi/exit_check.hpp"
#include "util/heap.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;

Tensor host_view(nb::handle capsule) {
  Tensor tensor = view_of(capsule);
  host_bytes(tensor);
  return tensor;
}

/// A checksum of the tensors' dtypes, shapes and bits. It is not negative.
std::int64_t checksum(nb::handle capsules) {
  std::uint64_t sum = 0;
  for (const Tensor& tensor : views_of(capsules)) {
    sum = XXH3_64bits_withSeed(tensor.shape.data(), std::span(tensor.shape).size_bytes(),
                               sum + static_cast<std::uint64_t>(tensor.dtype));
    sum = XXH3_64bits_withSeed(host_bytes(tensor), byte_size(tensor), sum);
  }
  return static_cast<std::int64_t>(sum >> 1);
}

nb::object clone(nb::handle capsule) {
  const Tensor source = host_view(capsule);
  Tensor copy = detail::tensor_on_heap(source.dtype, source.shape);
  detail::stream_copy(copy.data, source.data, byte_size(source));
  return capsule_of(std::move(copy));
}

bool is_within_rounding(nb::handle capsule, nb::handle reference) {
  const Tensor ours = host_view(capsule);
  const Tensor theirs = host_view(reference);
  return ours.dtype == theirs.dtype && ours.shape == theirs.shape &&
         detail::is_within_rounding(ours, theirs);
}

/// `variables` gives (key, label, capsule) one at a time, so that copies from a GPU do not pile up.
void keep_for_exit(const std::string& owner, int rank, const nb::iterable& variables) {
  std::vector<std::string> labels;
  std::vector<detail::FinalValue> values;
  for (const nb::handle variable : variables) {
    const auto key = nb::cast<std::string>(variable[0]);
    labels.push_back(nb::cast<std::string>(variable[1]));
    values.push_back(
        {XXH3_64bits(key.data(), key.size()), rank, detail::project(host_view(variable[2]))});
  }
  detail::keep_for_exit(owner, std::move(labels), std::move(values));
}

}  // namespace

void define_checksums(nb::module_& module) {
  module.def("checksum", checksum, nb::arg("capsules"));
  module.def("clone", clone, nb::arg("capsule"));
  module.def("is_within_rounding", is_within_rounding, nb::arg("capsule"), nb::arg("reference"));
  module.def("keep_for_exit", keep_for_exit, nb::arg("owner"), nb::arg("rank"),
             nb::arg("variables"));
}

}  // namespace roundel::python
