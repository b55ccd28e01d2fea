#include "tensorflow_api.hpp"

#include <dlfcn.h>

namespace roundel::tensorflow {
namespace {

// Look symbols up in the framework library itself. TensorFlow's other libraries have copies of some
// functions, which use separate registries.
void* framework() {
  static void* const handle = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) throw Failure(Code::Unknown, "libtensorflow_framework.so.2 is not loaded");
  return handle;
}

}  // namespace

Symbol::Symbol(const char* name) : address_(dlsym(framework(), name)) {
  if (address_ == nullptr) throw Failure(Code::Unknown, std::string("TensorFlow lacks ") + name);
}

const Api& api() {
  static const Api instance;
  return instance;
}

// `done` points into TensorFlow's stack, so the callback has to be copied. The C API hides its
// type, so check for a mangled symbol which shows that it is the std::function that we use.
std::function<void()> keep(Done* done) {
#ifdef __GLIBCXX__
  static const bool is_our_function =
      dlsym(framework(),
            "_ZN10tensorflow16ThreadPoolDevice12ComputeAsyncEPNS_13AsyncOpKernelE"
            "PNS_15OpKernelContextESt8functionIFvvEE") != nullptr;
  if (is_our_function) return *reinterpret_cast<std::function<void()>*>(done);
#endif
  return {};
}

void guarded(Context* context, const std::function<void()>& body) noexcept {
  const auto fail = [&](Code code, const char* message) {
    Status* const status = api().new_status();
    api().set_status(status, code, message);
    api().fail(context, status);
    api().delete_status(status);
  };
  try {
    body();
  } catch (const Failure& failure) {
    fail(failure.code(), failure.what());
  } catch (const std::bad_alloc&) {
    fail(Code::ResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    fail(Code::InvalidArgument, error.what());
  }
}

}  // namespace roundel::tensorflow
