#include "transport/mpi/library/binding.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "transport/mpi/library/abis.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// The most that any ABI writes for a version or an error.
constexpr std::size_t kLongestText = 8192;

void* bound_library = nullptr;
void (*finalize_hook)() = nullptr;

void* symbol(const char* name) {
  void* const address = dlsym(bound_library, name);
  if (address == nullptr)
    fail(ErrorCode::System, "the MPI library lacks {}: MPI 3.0 is needed", name);
  return address;
}

template <std::size_t Size>
struct Name {
  // NOLINTNEXTLINE(*-c-arrays,*-explicit-constructor): a literal becomes a template's argument.
  constexpr Name(const char (&literal)[Size]) { std::copy_n(literal, Size, text.begin()); }
  std::array<char, Size> text{};
};

[[noreturn]] void fail_with_code(const char* name, int code) {
  std::array<char, kLongestText> text{};
  int length = 0;
  reinterpret_cast<int (*)(int, char*, int*)>(symbol("MPI_Error_string"))(code, text.data(),
                                                                          &length);
  fail(ErrorCode::System, "{} failed: {}", name, text.data());
}

/// The arguments' types must be those of the function's parameters.
template <Name Function, class... Args>
void call(Args... args) {
  static const auto function = reinterpret_cast<int (*)(Args...)>(symbol(Function.text.data()));
  if (const int code = function(args...); code != 0) fail_with_code(Function.text.data(), code);
}

/// For a function whose last parameter is its result.
template <Name Function, class Result = int, class... Args>
Result get(Args... args) {
  Result result{};
  call<Function>(args..., &result);
  return result;
}

struct alignas(std::size_t) Status {
  std::array<int, 8> fields{};
};

template <class Handle>
class Binding final : public Mpi {
 public:
  explicit Binding(const MpiAbi<Handle>& abi) : abi_(abi) {}

  [[nodiscard]] bool initialized() const override { return get<"MPI_Initialized">() != 0; }
  [[nodiscard]] bool finalized() const override { return get<"MPI_Finalized">() != 0; }

  void init() override {
    get<"MPI_Init_thread">(static_cast<int*>(nullptr), static_cast<char***>(nullptr),
                           abi_.thread_multiple);
  }

  [[nodiscard]] bool takes_threads() const override {
    return get<"MPI_Query_thread">() == abi_.thread_multiple;
  }

  [[nodiscard]] std::string library_version() const override {
    std::array<char, kLongestText> text{};
    get<"MPI_Get_library_version">(text.data());
    return text.data();
  }

  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  void call_in_finalize(void (*function)()) override {
    finalize_hook = function;
    const auto never_copy =
        +[](Handle, int, void*, void*, void*, int* copied) { return *copied = 0; };
    const auto on_delete = +[](Handle, int, void*, void*) {
      finalize_hook();
      return 0;
    };
    int key = 0;
    call<"MPI_Comm_create_keyval">(never_copy, on_delete, &key, static_cast<void*>(nullptr));
    call<"MPI_Comm_set_attr">(abi_.self, key, static_cast<void*>(nullptr));
    call<"MPI_Comm_free_keyval">(&key);
  }

  void finalize() override { call<"MPI_Finalize">(); }
  void abort(int status) override { call<"MPI_Abort">(abi_.world, status); }

  [[nodiscard]] Comm world() const override { return static_cast<Comm>(abi_.world); }

  [[nodiscard]] std::optional<Comm> comm_f2c(int comm) const override {
    const Handle handle = abi_.comm_from_int == nullptr
                              ? static_cast<Handle>(comm)
                              : reinterpret_cast<Handle (*)(int)>(symbol(abi_.comm_from_int))(comm);
    return handle == abi_.null_comm ? std::nullopt : std::optional(static_cast<Comm>(handle));
  }

  [[nodiscard]] int rank(Comm comm) const override { return get<"MPI_Comm_rank">(raw(comm)); }
  [[nodiscard]] int size(Comm comm) const override { return get<"MPI_Comm_size">(raw(comm)); }

  Comm comm_idup(Comm comm, void (*wait)(Request)) override {
    // MPI may write it at any time until the request completes, even if the wait throws.
    static thread_local Handle copy;
    wait(start<"MPI_Comm_idup">(raw(comm), &copy));
    return static_cast<Comm>(copy);
  }

  Comm comm_create_group(Comm comm, std::span<const int> ranks) override {
    auto all = get<"MPI_Comm_group", Handle>(raw(comm));
    auto chosen = get<"MPI_Group_incl", Handle>(all, static_cast<int>(ranks.size()), ranks.data());
    const auto created = get<"MPI_Comm_create_group", Handle>(raw(comm), chosen, 0);
    for (Handle* group : {&chosen, &all}) call<"MPI_Group_free">(group);
    return static_cast<Comm>(created);
  }

  Comm comm_split_by_host(Comm comm) override {
    return static_cast<Comm>(get<"MPI_Comm_split_type", Handle>(raw(comm), abi_.comm_type_shared,
                                                                rank(comm), abi_.null_info));
  }

  void return_errors(Comm comm) override {
    call<"MPI_Comm_set_errhandler">(raw(comm), abi_.errors_return);
  }

  void comm_free(Comm comm) override {
    Handle handle = raw(comm);
    call<"MPI_Comm_free">(&handle);
  }

  Request isend(const void* data, int bytes, int peer, int tag, Comm comm) override {
    return start<"MPI_Isend">(data, bytes, abi_.byte, peer, tag, raw(comm));
  }

  Request irecv(void* data, int bytes, int peer, int tag, Comm comm) override {
    return start<"MPI_Irecv">(data, bytes, abi_.byte, peer, tag, raw(comm));
  }

  std::optional<Message> improbe(int tag, Comm comm) override {
    int found = 0;
    Handle message{};
    Status status;
    call<"MPI_Improbe">(abi_.any_source, tag, raw(comm), &found, &message, &status);
    if (found == 0) return std::nullopt;
    return Message{static_cast<std::uintptr_t>(message), status.fields[abi_.source_in_status],
                   get<"MPI_Get_count">(&status, abi_.byte)};
  }

  Request imrecv(void* data, const Message& message) override {
    Handle handle = raw(message.handle);
    return start<"MPI_Imrecv">(data, message.bytes, abi_.byte, &handle);
  }

  bool test(Request& request) override {
    Handle handle = raw(request);
    int done = 0;
    Status status;
    call<"MPI_Test">(&handle, &done, &status);
    request = static_cast<Request>(handle);
    return done != 0;
  }

  Request iallreduce(void* data, int count, DType dtype, Op op, Comm comm) override {
    return start<"MPI_Iallreduce">(abi_.in_place, data, count, type(dtype), operation(op),
                                   raw(comm));
  }

  Request iallgather(const void* own, void* all, int bytes, Comm comm) override {
    return start<"MPI_Iallgather">(own, bytes, abi_.byte, all, bytes, abi_.byte, raw(comm));
  }

  Request ibarrier(Comm comm) override { return start<"MPI_Ibarrier">(raw(comm)); }

  void allreduce(void* data, int count, DType dtype, Op op, Comm comm) override {
    call<"MPI_Allreduce">(abi_.in_place, data, count, type(dtype), operation(op), raw(comm));
  }

  void bcast(void* data, int count, DType dtype, int root, Comm comm) override {
    call<"MPI_Bcast">(data, count, type(dtype), root, raw(comm));
  }

  void allgather(const void* own, void* all, int count, DType dtype, Comm comm) override {
    call<"MPI_Allgather">(own, count, type(dtype), all, count, type(dtype), raw(comm));
  }

  void alltoall(const void* in, void* out, int count, DType dtype, Comm comm) override {
    call<"MPI_Alltoall">(in, count, type(dtype), out, count, type(dtype), raw(comm));
  }

  void reduce_scatter_block(const void* in, void* out, int count, DType dtype, Comm comm) override {
    call<"MPI_Reduce_scatter_block">(in, out, count, type(dtype), abi_.sum, raw(comm));
  }

  void barrier(Comm comm) override { call<"MPI_Barrier">(raw(comm)); }

 private:
  static Handle raw(auto handle) { return static_cast<Handle>(handle); }

  template <Name Function, class... Args>
  static Request start(Args... args) {
    return static_cast<Request>(get<Function, Handle>(args...));
  }

  [[nodiscard]] Handle type(DType dtype) const {
    switch (dtype) {
      case DType::UInt8: return abi_.byte;
      case DType::Int32: return abi_.int32;
      case DType::Int64: return abi_.int64;
      case DType::Float32: return abi_.float32;
      case DType::Float64: return abi_.float64;
      default: refuse("MPI has no such dtype");
    }
  }

  [[nodiscard]] Handle operation(Op op) const {
    if (op == Op::Sum) return abi_.sum;
    return op == Op::Min ? abi_.min : abi_.max;
  }

  MpiAbi<Handle> abi_;
};

// A library with another ABI may also have the version function, which then reports -1.
bool has_standard_abi() {
  if (dlsym(bound_library, "MPI_Abi_get_version") == nullptr) return false;
  int major = 0;
  get<"MPI_Abi_get_version">(&major);
  return major > 0;
}

}  // namespace

std::unique_ptr<Mpi> bind_mpi(void* library) {
  bound_library = library;
  if (has_standard_abi()) return std::make_unique<Binding<std::uintptr_t>>(kStandardAbi);
  if (dlsym(library, "ompi_mpi_comm_world") == nullptr)
    return std::make_unique<Binding<int>>(kMpichAbi);
  const auto address_of = [](const char* name) {
    return reinterpret_cast<std::uintptr_t>(symbol(name));
  };
  return std::make_unique<Binding<std::uintptr_t>>(open_mpi_abi(address_of));
}

}  // namespace roundel::detail
