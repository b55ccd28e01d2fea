// What elastic states need beside the collectives.

#include <nanobind/stl/string_view.h>

#include "core/supervisor.hpp"
#include "handles.hpp"
#include "parts.hpp"
#include "roundel/roundel.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;
using detail::News;

bool tell_launcher(News news, int value, const nb::bytes& text) {
  return detail::tell_supervisor(news, value, {text.c_str(), text.size()});
}

/// All ranks' arrays have one length.
void broadcast_bytes(nb::bytearray bytes, int root, std::string_view name) {
  const Tensor tensor{bytes.data(), DType::UInt8, {static_cast<std::int64_t>(bytes.size())}};
  const Work work = engine().broadcast(tensor, {.name = std::string(name), .root = root});
  bytes.inc_ref();  // It stays if Ctrl-C ends the wait before the operation.
  wait_interruptibly(work);
  bytes.dec_ref();
  work.wait();
}

}  // namespace

void define_elastic(nb::module_& module) {
  nb::enum_<News>(module, "News")
      .value("COMMITTED", News::Committed)
      .value("LEAVING", News::Leaving)
      .value("PINNED", News::Pinned)
      .value("HOPELESS", News::Hopeless);
  module.def("tell_launcher", tell_launcher);
  module.def("broadcast_bytes", broadcast_bytes);
}

}  // namespace roundel::python
