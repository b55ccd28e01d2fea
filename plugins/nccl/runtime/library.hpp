#pragma once

#include <nccl.h>

#include <optional>
#include <string_view>

namespace roundel::nccl {

/// NCCL's functions. They are found at run time, so that the framework's copy is the only one.
class Library {
  void* find(const char* name);
  template <class Function>
  struct Symbol {
    Symbol(Library* library, const char* name)
        : function(reinterpret_cast<Function*>(library->find(name))) {}
    template <class... Arguments>
    auto operator()(Arguments... arguments) const {
      return function(arguments...);
    }
    Function* function;
  };

  /// The types are spelt out, since the oldest nccl.h that Roundel builds with lacks these.
  struct Registration {
    Library* library;
    Symbol<ncclResult_t(void**, std::size_t)> allocate{library, "ncclMemAlloc"};
    Symbol<ncclResult_t(void*)> free{library, "ncclMemFree"};
    Symbol<ncclResult_t(ncclComm_t, void*, std::size_t, void**)> add{library, "ncclCommRegister"};
    Symbol<ncclResult_t(ncclComm_t, void*)> remove{library, "ncclCommDeregister"};
  };

  void* handle_;
  std::optional<Registration> registration_;
  Library();

 public:
  static const Library& get();

  /// Throws if the call has failed.
  void check(ncclResult_t result, std::string_view call) const;
  /// The calls for registered memory. Throws if NCCL is too old for them.
  [[nodiscard]] const Registration& registration() const;

  Symbol<decltype(ncclGetErrorString)> error_string{this, "ncclGetErrorString"};
  Symbol<decltype(ncclGetLastError)> last_error{this, "ncclGetLastError"};
  Symbol<decltype(ncclGetUniqueId)> unique_id{this, "ncclGetUniqueId"};
  Symbol<decltype(ncclCommInitRankConfig)> init{this, "ncclCommInitRankConfig"};
  Symbol<decltype(ncclCommGetAsyncError)> state{this, "ncclCommGetAsyncError"};
  Symbol<decltype(ncclCommFinalize)> finalize{this, "ncclCommFinalize"};
  Symbol<decltype(ncclCommDestroy)> destroy{this, "ncclCommDestroy"};
  Symbol<decltype(ncclCommAbort)> abort{this, "ncclCommAbort"};
  Symbol<decltype(ncclGroupStart)> group_start{this, "ncclGroupStart"};
  Symbol<decltype(ncclGroupEnd)> group_end{this, "ncclGroupEnd"};
  Symbol<decltype(ncclAllReduce)> allreduce{this, "ncclAllReduce"};
  Symbol<decltype(ncclReduceScatter)> reducescatter{this, "ncclReduceScatter"};
  Symbol<decltype(ncclAllGather)> allgather{this, "ncclAllGather"};
  Symbol<decltype(ncclBroadcast)> broadcast{this, "ncclBroadcast"};
  Symbol<decltype(ncclSend)> send{this, "ncclSend"};
  Symbol<decltype(ncclRecv)> receive{this, "ncclRecv"};
};

}  // namespace roundel::nccl
