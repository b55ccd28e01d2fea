#pragma once

#include <unistd.h>

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Releases the GIL. If a daemon thread wakes after the interpreter has ended, Python unwinds it,
/// which aborts the process inside a destructor. Such a thread sleeps here instead.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace roundel::python
