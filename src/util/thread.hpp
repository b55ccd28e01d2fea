#pragma once

#include <pthread.h>

#include <csignal>
#include <memory>
#include <thread>

namespace roundel::detail {

/// Starts a thread that blocks all signals. They are for the program's threads: Python, for one,
/// handles them only on its main thread.
std::thread start_without_signals(const char* name, auto body) {
  sigset_t all;
  sigset_t saved;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &saved);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&saved, restore);
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace roundel::detail
