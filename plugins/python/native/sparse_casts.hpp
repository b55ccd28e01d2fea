// Lets nanobind pass tensors as DLPack capsules, and wait for other ranks interruptibly.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "dlpack.hpp"
#include "roundel/sparse.hpp"
#include "without_gil.hpp"

namespace roundel::python {

/// Releases the GIL, and lets signal handlers raise while the call waits.
class InterruptibleWait {
 public:
  InterruptibleWait() {
    sparse::set_interrupt_check([] {
      const nanobind::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    });
  }
  InterruptibleWait(const InterruptibleWait&) = delete;
  InterruptibleWait& operator=(const InterruptibleWait&) = delete;
  ~InterruptibleWait() { sparse::set_interrupt_check(nullptr); }

 private:
  WithoutGil unlocked_;
};

constexpr nanobind::call_guard<InterruptibleWait> kWaits;

/// Returns a class whose constructor takes the fields in their order.
template <class Struct, class... Fields>
nanobind::class_<Struct> define_struct(nanobind::module_& module, const char* name,
                                       auto... field_names) {
  nanobind::class_<Struct> type(module, name);
  type.def(
      "__init__", [](Struct* self, Fields... fields) { new (self) Struct{std::move(fields)...}; },
      nanobind::arg(field_names)...);
  return type;
}

}  // namespace roundel::python

/// A tensor from Python owns its capsule, and freeing that needs the GIL. The engine's threads
/// cannot take the GIL, so never give them such a tensor. The table code copies what it sends.
template <>
struct nanobind::detail::type_caster<roundel::Tensor> {
  NB_TYPE_CASTER(roundel::Tensor, const_name("object"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      value = roundel::python::view_of(source);
      value.owner.reset(source.inc_ref().ptr(), [](PyObject* capsule) {
        const gil_scoped_acquire locked;
        Py_DECREF(capsule);
      });
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  static handle from_cpp(const roundel::Tensor& tensor, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    try {
      return roundel::python::capsule_of(tensor).release();
    } catch (const std::exception&) {
      return {};
    }
  }
};
