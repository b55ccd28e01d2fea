// Helpers for elastic states, other than the collectives.

#include <fcntl.h>

#include <nanobind/stl/string_view.h>

#include "handles.hpp"
#include "kernels/copy.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"
#include "status/status_event.hpp"
#include "without_gil.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;
using detail::EventType;

bool report_status(EventType type, int value, const nb::bytes& text) {
  return detail::report_status(type, value, {text.c_str(), text.size()});
}

/// The array must have the same length on all ranks.
void broadcast_bytes(nb::bytearray bytes, int root, std::string_view name) {
  const Tensor tensor{bytes.data(), DType::UInt8, {static_cast<std::int64_t>(bytes.size())}};
  const Work work = engine().broadcast(tensor, {.name = std::string(name), .root = root});
  bytes.inc_ref();  // Leaked if Ctrl-C ends the wait, since the operation still uses it.
  wait_interruptibly(work);
  bytes.dec_ref();
  work.wait();
}

const Py_buffer& buffer_of(nb::handle view) {
  if (!PyMemoryView_Check(view.ptr()) ||
      PyBuffer_IsContiguous(PyMemoryView_GET_BUFFER(view.ptr()), 'C') == 0) {
    throw nb::type_error("expected a contiguous memoryview");
  }
  return *PyMemoryView_GET_BUFFER(view.ptr());
}

void copy_past_cache(nb::handle to, nb::handle from) {
  const Py_buffer& target = buffer_of(to);
  const Py_buffer& source = buffer_of(from);
  if (target.readonly != 0 || target.len != source.len)
    throw nb::value_error("the target cannot take the source");
  detail::stream_copy(target.buf, source.buf, source.len);
}

/// Only a hint: the fsync that follows reports any error.
void start_writeback(int file) { sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE); }

}  // namespace

void define_elastic(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<EventType>(module, "EventType")
      .value("COMMITTED", EventType::Committed)
      .value("LEAVING", EventType::Leaving)
      .value("PINNED", EventType::Pinned)
      .value("UNRECOVERABLE", EventType::Unrecoverable);
  module.def("report_status", report_status, "type"_a, "value"_a, "text"_a,
             "Sends a status event to the launcher, and returns whether that worked.");
  module.def("broadcast_bytes", broadcast_bytes, "data"_a, "root"_a, "name"_a);
  module.def("copy_past_cache", copy_past_cache, "target"_a, "source"_a,
             "Copies between memoryviews without filling the processor's cache.");
  module.def("start_writeback", start_writeback, "descriptor"_a, nb::call_guard<WithoutGil>());
}

}  // namespace roundel::python
