// What differs between MPI's three binary interfaces: the type of a handle, the values of the
// constants, and the layout of MPI_Status. These never change within a library's SONAME.
#pragma once

#include <cstdint>
#include <functional>

namespace roundel::detail {

template <class HandleType>
struct MpiAbi {
  using Handle = HandleType;

  Handle world, self, null_comm, null_info, errors_return;
  Handle byte, int32, int64, float32, float64;
  Handle sum, min, max;
  std::intptr_t in_place;
  int any_source;
  int thread_multiple;
  int comm_type_shared;
  /// The index of MPI_SOURCE in an MPI_Status, as an array of int.
  int source_in_status;
  /// The function that is MPI_Comm_f2c. It is null where the handle is that number itself.
  const char* comm_from_int;
};

/// libmpi.so.12
constexpr MpiAbi<int> kMpichAbi{
    .world = 0x44000000,
    .self = 0x44000001,
    .null_comm = 0x04000000,
    .null_info = 0x1c000000,
    .errors_return = 0x54000001,
    .byte = 0x4c00010d,
    .int32 = 0x4c000439,
    .int64 = 0x4c00083a,
    .float32 = 0x4c00040a,
    .float64 = 0x4c00080b,
    .sum = 0x58000003,
    .min = 0x58000002,
    .max = 0x58000001,
    .in_place = -1,
    .any_source = -2,
    .thread_multiple = 3,
    .comm_type_shared = 1,
    .source_in_status = 2,
    .comm_from_int = nullptr,
};

/// libmpi_abi.so.1, which MPI 5 has made standard. Its handles are pointers with small values.
constexpr MpiAbi<std::uintptr_t> kStandardAbi{
    .world = 0x101,
    .self = 0x102,
    .null_comm = 0x100,
    .null_info = 0x130,
    .errors_return = 0x143,
    .byte = 0x247,
    .int32 = 0x250,
    .int64 = 0x258,
    .float32 = 0x210,
    .float64 = 0x214,
    .sum = 0x21,
    .min = 0x22,
    .max = 0x23,
    .in_place = 1,
    .any_source = -1,
    .thread_multiple = 4096,
    .comm_type_shared = 221,
    .source_in_status = 0,
    .comm_from_int = "MPI_Comm_fromint",
};

/// libmpi.so.40. Its handles are the addresses of its variables.
inline MpiAbi<std::uintptr_t> open_mpi_abi(
    const std::function<std::uintptr_t(const char*)>& address_of) {
  return {
      .world = address_of("ompi_mpi_comm_world"),
      .self = address_of("ompi_mpi_comm_self"),
      .null_comm = address_of("ompi_mpi_comm_null"),
      .null_info = address_of("ompi_mpi_info_null"),
      .errors_return = address_of("ompi_mpi_errors_return"),
      .byte = address_of("ompi_mpi_byte"),
      .int32 = address_of("ompi_mpi_int32_t"),
      .int64 = address_of("ompi_mpi_int64_t"),
      .float32 = address_of("ompi_mpi_float"),
      .float64 = address_of("ompi_mpi_double"),
      .sum = address_of("ompi_mpi_op_sum"),
      .min = address_of("ompi_mpi_op_min"),
      .max = address_of("ompi_mpi_op_max"),
      .in_place = 1,
      .any_source = -1,
      .thread_multiple = 3,
      .comm_type_shared = 0,
      .source_in_status = 0,
      .comm_from_int = "MPI_Comm_f2c",
  };
}

}  // namespace roundel::detail
