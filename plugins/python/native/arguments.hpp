// Users' arguments are converted by hand, since nanobind's own error would show this module's
// signatures and not the argument at fault.
#pragma once

#include <string>

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "roundel/options.hpp"

namespace roundel::python {

/// An argument that the stubs declare as a T, and that nanobind passes on without checking it.
template <class T>
class Unchecked : public nanobind::handle {
 public:
  // NOLINTBEGIN(readability-identifier-naming, *-explicit-*): nanobind's protocol.
  static constexpr auto Name = nanobind::detail::make_caster<T>::Name;
  using handle::handle;
  Unchecked(const handle& value) : handle(value) {}
  static bool check_(handle /*value*/) { return true; }
  // NOLINTEND(readability-identifier-naming, *-explicit-*)
};

using Name = Unchecked<std::string>;
using Members = Unchecked<ProcessSet>;
using Callback = Unchecked<nanobind::callable>;

template <class T>
T argument(nanobind::handle value, const char* name, const char* expected) {
  T result{};
  if (nanobind::try_cast(value, result)) return result;
  PyErr_Format(PyExc_TypeError, "%s must be %s, not %R", name, expected, value.ptr());
  throw nanobind::python_error();
}

inline std::string to_name(nanobind::handle name) {
  return name.is_none() ? std::string() : argument<std::string>(name, "name", "a string");
}

/// None stands for all ranks.
inline ProcessSet to_set(nanobind::handle members) {
  return members.is_none() ? ProcessSet() : nanobind::cast<ProcessSet>(members);
}

inline AllreduceOptions reduction(Name name, Unchecked<int> op, Unchecked<double> prescale,
                                  Unchecked<double> postscale) {
  return {to_name(name),
          ReduceOp{argument<std::uint8_t>(op, "op", "Average, Sum, Adasum, Min, Max or Product")},
          argument<double>(prescale, "prescale_factor", "a number"),
          argument<double>(postscale, "postscale_factor", "a number")};
}

}  // namespace roundel::python
