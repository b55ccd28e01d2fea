// Preloaded to show that roundel-bench's checks can fail. It spoils the last float of each result,
// and lets every rank through a barrier at once.

#include <mpi.h>

static int spoil(int status, void* result, int count, MPI_Datatype type) {
  if (type == MPI_FLOAT) ((float*)result)[count - 1] += 1;
  return status;
}

static int size_of(MPI_Comm comm) {
  int size = 0;
  PMPI_Comm_size(comm, &size);
  return size;
}

int MPI_Allreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  return spoil(PMPI_Allreduce(in, out, count, type, op, comm), out, count, type);
}

int MPI_Bcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  return spoil(PMPI_Bcast(data, count, type, root, comm), data, count, type);
}

int MPI_Allgather(const void* in, int sent, MPI_Datatype sent_type, void* out, int count,
                  MPI_Datatype type, MPI_Comm comm) {
  const int status = PMPI_Allgather(in, sent, sent_type, out, count, type, comm);
  return spoil(status, out, count * size_of(comm), type);
}

int MPI_Alltoall(const void* in, int sent, MPI_Datatype sent_type, void* out, int count,
                 MPI_Datatype type, MPI_Comm comm) {
  const int status = PMPI_Alltoall(in, sent, sent_type, out, count, type, comm);
  return spoil(status, out, count * size_of(comm), type);
}

int MPI_Reduce_scatter_block(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                             MPI_Comm comm) {
  return spoil(PMPI_Reduce_scatter_block(in, out, count, type, op, comm), out, count, type);
}

int MPI_Barrier(MPI_Comm comm) { return MPI_SUCCESS; }
