// The part of MPI that Roundel uses. The library is loaded at run time, so that one build serves
// every MPI, and nothing includes mpi.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "roundel/export.h"
#include "roundel/tensor.hpp"
#include "transport/mpi/library/installation.hpp"

namespace roundel::detail {

/// Each method is the MPI call of that name, and throws an Error if that fails. Data is bytes
/// unless a dtype is given, which may be UInt8, Int32, Int64, Float32 or Float64.
class Mpi {
 public:
  enum class Comm : std::uintptr_t {};
  enum class Request : std::uintptr_t {};
  enum class Op : std::uint8_t { Sum, Min, Max };

  /// A message that has arrived, and that only imrecv() can receive now.
  struct Message {
    std::uintptr_t handle;
    int source;
    int bytes;
  };

  virtual ~Mpi() = default;

  [[nodiscard]] virtual bool initialized() const = 0;
  [[nodiscard]] virtual bool finalized() const = 0;
  /// Asks for MPI_THREAD_MULTIPLE.
  virtual void init() = 0;
  [[nodiscard]] virtual bool takes_threads() const = 0;
  [[nodiscard]] virtual std::string library_version() const = 0;
  /// MPI_Finalize calls `function` first, while MPI still works. There can be only one.
  virtual void call_in_finalize(void (*function)()) = 0;
  virtual void finalize() = 0;
  virtual void abort(int status) = 0;

  [[nodiscard]] virtual Comm world() const = 0;
  /// Returns nothing for MPI_COMM_NULL.
  [[nodiscard]] virtual std::optional<Comm> comm_f2c(int comm) const = 0;
  [[nodiscard]] virtual int rank(Comm comm) const = 0;
  [[nodiscard]] virtual int size(Comm comm) const = 0;
  /// `wait` must complete the request.
  virtual Comm comm_idup(Comm comm, void (*wait)(Request)) = 0;
  virtual Comm comm_create_group(Comm comm, std::span<const int> ranks) = 0;
  virtual Comm comm_split_by_host(Comm comm) = 0;
  virtual void return_errors(Comm comm) = 0;
  virtual void comm_free(Comm comm) = 0;

  virtual Request isend(const void* data, int bytes, int peer, int tag, Comm comm) = 0;
  virtual Request irecv(void* data, int bytes, int peer, int tag, Comm comm) = 0;
  /// From any source.
  virtual std::optional<Message> improbe(int tag, Comm comm) = 0;
  virtual Request imrecv(void* data, const Message& message) = 0;
  /// A request that has completed may be tested again.
  virtual bool test(Request& request) = 0;

  // Reductions work in place.
  virtual Request iallreduce(void* data, int count, DType dtype, Op op, Comm comm) = 0;
  virtual Request iallgather(const void* own, void* all, int bytes, Comm comm) = 0;
  virtual Request ibarrier(Comm comm) = 0;

  // For roundel-bench, which compares Roundel's collectives with these.
  virtual void allreduce(void* data, int count, DType dtype, Op op, Comm comm) = 0;
  virtual void bcast(void* data, int count, DType dtype, int root, Comm comm) = 0;
  virtual void allgather(const void* own, void* all, int count, DType dtype, Comm comm) = 0;
  virtual void alltoall(const void* in, void* out, int count, DType dtype, Comm comm) = 0;
  virtual void reduce_scatter_block(const void* in, void* out, int count, DType dtype,
                                    Comm comm) = 0;
  virtual void barrier(Comm comm) = 0;
};

/// Loads MPI unless that is done. It prefers one that is in the process already, and else takes
/// what find_mpi() gives. `family` is the one that the launcher needs.
Mpi& load_mpi(std::optional<MpiFamily> family);

/// The MPI that load_mpi() has returned.
ROUNDEL_API Mpi& mpi();

/// Whether the program or Roundel has started an MPI. This loads none.
bool mpi_is_running();

/// The installation of the MPI that is loaded, or that load_mpi() would load.
MpiInstallation chosen_mpi(std::optional<MpiFamily> family);

}  // namespace roundel::detail
