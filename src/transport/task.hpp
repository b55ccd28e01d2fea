#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace roundel::detail {

/// A coroutine for a collective in progress. It suspends instead of blocking, so any thread can
/// resume it, and the engine can do its other work meanwhile. A Task can co_await another.
class [[nodiscard]] Task {
 public:
  struct Promise;
  using promise_type = Promise;  // NOLINT(readability-identifier-naming)
  using Handle = std::coroutine_handle<Promise>;

  struct Promise {
    Handle awaited{};
    bool (*condition)(void*) = nullptr;
    void* condition_state = nullptr;
    std::exception_ptr error{};

    // NOLINTBEGIN(readability-convert-member-functions-to-static): the language calls these.
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    // NOLINTEND(readability-convert-member-functions-to-static)
    void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

  /// Runs to the next suspension. Returns false if the task was blocked and nothing happened.
  bool step() {
    const bool advanced = step(handle_);
    if (done()) await_resume();
    return advanced;
  }
  [[nodiscard]] bool done() const { return handle_.done(); }

  [[nodiscard]] bool await_ready() const { return done(); }
  void await_suspend(Handle caller) const { caller.promise().awaited = handle_; }
  void await_resume() const {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
  }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  // A loop instead of symmetric transfer, whose stack grows without bound in unoptimised builds.
  static bool step(Handle handle) {
    Promise& promise = handle.promise();
    bool advanced = false;
    do {
      if (promise.awaited) {
        advanced |= step(promise.awaited);
        if (!promise.awaited.done()) return advanced;
        promise.awaited = {};
      } else if (promise.condition != nullptr && !promise.condition(promise.condition_state)) {
        return false;
      }
      promise.condition = nullptr;
      handle.resume();
      advanced = true;
    } while (promise.awaited);
    return true;
  }

  Handle handle_;
};

template <class Condition>
class Until {
 public:
  explicit Until(Condition condition) : condition_(condition) {}

  bool await_ready() { return condition_(); }
  void await_suspend(Task::Handle task) {
    task.promise().condition = [](void* self) { return static_cast<Until*>(self)->condition_(); };
    task.promise().condition_state = this;
  }
  void await_resume() const {}

 private:
  Condition condition_;
};

/// `co_await Yield{}` hands control back between chunks, so that no step takes long.
using Yield = std::suspend_always;

}  // namespace roundel::detail
