/* The C ABI. It drives the same engine as the C++ API, whose headers state the contracts.
 *
 * Any thread may call any function. A function that returns roundel_status leaves its results
 * unset on failure, and roundel_last_error() then gives the cause. It returns
 * ROUNDEL_INVALID_ARGUMENT if a required pointer is NULL, and ROUNDEL_NOT_INITIALIZED if it needs
 * the engine and none is running. Later ABI versions only add functions, constants, and fields at
 * the end of structs that begin with `struct_size`. */
#ifndef ROUNDEL_ROUNDEL_H
#define ROUNDEL_ROUNDEL_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#include "roundel/export.h"

#ifdef __cplusplus
extern "C" {
#endif

#define ROUNDEL_ABI_VERSION 2

typedef int32_t roundel_status;
enum {
  ROUNDEL_OK = 0,
  ROUNDEL_INVALID_ARGUMENT = 1, /* Refused on this rank; nothing was submitted. */
  ROUNDEL_NOT_INITIALIZED = 2,  /* Before roundel_init(), or after roundel_shutdown(). */
  ROUNDEL_DUPLICATE_NAME = 3,   /* Refused on this rank; the earlier operation goes on. */
  ROUNDEL_MISMATCH = 4,         /* Ranks disagree. All get this, and the engine stays usable. */
  ROUNDEL_SHUTDOWN = 5,         /* A rank has shut down, failed or gone. */
  ROUNDEL_OUT_OF_MEMORY = 6,
  ROUNDEL_SYSTEM = 7, /* MPI or the operating system failed. */
  ROUNDEL_STALLED = 8 /* The ranks' operations cannot match, so the engines have ended. */
};

enum {
  ROUNDEL_BOOL = 0,
  ROUNDEL_INT8 = 1,
  ROUNDEL_INT16 = 2,
  ROUNDEL_INT32 = 3,
  ROUNDEL_INT64 = 4,
  ROUNDEL_UINT8 = 5,
  ROUNDEL_UINT16 = 6,
  ROUNDEL_UINT32 = 7,
  ROUNDEL_UINT64 = 8,
  ROUNDEL_FLOAT16 = 9,
  ROUNDEL_BFLOAT16 = 10,
  ROUNDEL_FLOAT32 = 11,
  ROUNDEL_FLOAT64 = 12,
  ROUNDEL_COMPLEX64 = 13,
  ROUNDEL_COMPLEX128 = 14
};

enum {
  ROUNDEL_AVERAGE = 0,
  ROUNDEL_SUM = 1,
  ROUNDEL_ADASUM = 2,
  ROUNDEL_MIN = 3,
  ROUNDEL_MAX = 4,
  ROUNDEL_PRODUCT = 5
};

enum { ROUNDEL_UNCOMPRESSED = 0, ROUNDEL_AS_FLOAT16 = 1, ROUNDEL_AS_BFLOAT16 = 2 };

enum { ROUNDEL_CPU = 1, ROUNDEL_CUDA = 2 };

/* Contiguous, row-major elements. Calls copy `shape`; `data` must outlive the operation. */
typedef struct roundel_tensor {
  void* data;
  const int64_t* shape;
  int32_t ndim;
  int32_t dtype;
  int32_t device_type;
  int32_t device_index;
} roundel_tensor;

/* The program's allocator for a device. Any thread may call it, for as long as the engine or one of
 * its works exists. */
typedef struct roundel_allocator {
  void* context;
  /* Points `tensor->data` at `bytes` of memory, which may be 0. Returns a handle for release(), or
   * NULL if there is no memory. It may block. The engine uses the memory after what is in `*stream`
   * on return. That is the operation's stream, unless this stores another. */
  void* (*allocate)(void* context, roundel_tensor* tensor, uint64_t bytes, void** stream);
  /* Called once the work has been freed, and the device has finished the operation. */
  void (*release)(void* context, void* handle);
} roundel_allocator;

/* Start from ROUNDEL_OPTIONS_INIT, or pass NULL for those defaults. */
typedef struct roundel_options {
  size_t struct_size;
  const char* name;      /* NULL or empty: pairs with other unnamed operations, in order */
  double prescale;       /* allreduce, reducescatter */
  double postscale;      /* allreduce, reducescatter */
  int32_t op;            /* allreduce, reducescatter */
  int32_t root;          /* broadcast */
  const int32_t* ranks;  /* the process set; none: all ranks */
  const int64_t* splits; /* alltoall; none: equal ones */
  int32_t rank_count;
  int32_t split_count;
  int64_t compression; /* allreduce, reducescatter */
  void* stream;        /* of tensors on a device; NULL: its default stream */
  /* Since version 2: makes the outputs on a device that are not given. NULL: the engine does. */
  const roundel_allocator* allocator;
} roundel_options;

#define ROUNDEL_OPTIONS_INIT                                                      \
  {sizeof(roundel_options), NULL, 1.0, 1.0, ROUNDEL_AVERAGE, 0, NULL, NULL, 0, 0, \
   ROUNDEL_UNCOMPRESSED,    NULL, NULL}

typedef struct roundel_work roundel_work;
typedef struct roundel_buffer roundel_buffer;

/* Returns the library's ABI version. It serves every program whose ROUNDEL_ABI_VERSION is at most
 * this. */
ROUNDEL_API int32_t roundel_abi_version(void);
/* Returns the library's version as a static string. */
ROUNDEL_API const char* roundel_version(void);
/* The message of this thread's last failure, valid until its next one. */
ROUNDEL_API const char* roundel_last_error(void);

/* Starts the engine among all of the launcher's processes, each of which must call it. It returns
 * ROUNDEL_INVALID_ARGUMENT for a bad setting, or ROUNDEL_SYSTEM if MPI or the job cannot start. */
ROUNDEL_API roundel_status roundel_init(void);

/* Starts the engine among `rank_count` `ranks` (none: all) of a communicator. `mpi_comm` points to
 * its MPI_Comm_c2f value (NULL: MPI_COMM_WORLD). It fails as roundel_init() does, and with
 * ROUNDEL_INVALID_ARGUMENT for a bad list of ranks. */
ROUNDEL_API roundel_status roundel_init_among(const int32_t* ranks, int32_t rank_count,
                                              const int32_t* mpi_comm);
/* Ends the job's engines. Operations that not all ranks have submitted fail on every rank. It does
 * nothing if no engine is running. */
ROUNDEL_API roundel_status roundel_shutdown(void);
/* Returns 1 while the engine is running, and 0 otherwise. */
ROUNDEL_API int32_t roundel_is_initialized(void);

/* These store this rank's position and the number of ranks: in the job, on this host, and among the
 * ranks with the same local rank. They return ROUNDEL_NOT_INITIALIZED without an engine. */
ROUNDEL_API roundel_status roundel_rank(int32_t* rank);
ROUNDEL_API roundel_status roundel_size(int32_t* size);
ROUNDEL_API roundel_status roundel_local_rank(int32_t* rank);
ROUNDEL_API roundel_status roundel_local_size(int32_t* size);
ROUNDEL_API roundel_status roundel_cross_rank(int32_t* rank);
ROUNDEL_API roundel_status roundel_cross_size(int32_t* size);

/* The collectives submit an operation and return at once. They store its handle in `*work`; free
 * that with roundel_work_free(). `input` is this rank's data, and must stay unchanged until the
 * operation ends. `output` receives the result. A NULL `output` means in place for allreduce and
 * broadcast, and otherwise that the engine allocates it. `options` may be NULL. Bad arguments
 * return ROUNDEL_INVALID_ARGUMENT or ROUNDEL_DUPLICATE_NAME here, and ranks that disagree get
 * ROUNDEL_MISMATCH from the wait. */

/* Reduces `input` over the ranks. All tensors have the same dtype and shape. */
ROUNDEL_API roundel_status roundel_allreduce(const roundel_tensor* input,
                                             const roundel_tensor* output,
                                             const roundel_options* options, roundel_work** work);
/* Copies the `input` of rank `options->root` to all ranks. All tensors have the same dtype and
 * shape. */
ROUNDEL_API roundel_status roundel_broadcast(const roundel_tensor* input,
                                             const roundel_tensor* output,
                                             const roundel_options* options, roundel_work** work);
/* Concatenates the ranks' `input` along the first dimension, which may differ between ranks. */
ROUNDEL_API roundel_status roundel_allgather(const roundel_tensor* input,
                                             const roundel_tensor* output,
                                             const roundel_options* options, roundel_work** work);
/* Sends each member its rows of `input`, as `options->splits` divides them, and concatenates the
 * rows that arrive. */
ROUNDEL_API roundel_status roundel_alltoall(const roundel_tensor* input,
                                            const roundel_tensor* output,
                                            const roundel_options* options, roundel_work** work);
/* Reduces like roundel_allreduce(), and gives each member its share of the rows. If they do not
 * divide evenly, the first members get one more. */
ROUNDEL_API roundel_status roundel_reducescatter(const roundel_tensor* input,
                                                 const roundel_tensor* output,
                                                 const roundel_options* options,
                                                 roundel_work** work);
/* Ends once all members have submitted it. It uses the name and the ranks in `options`. */
ROUNDEL_API roundel_status roundel_barrier(const roundel_options* options, roundel_work** work);
/* Lets the other ranks' operations continue without this rank, and ends once all ranks have joined.
 * This rank must submit nothing meanwhile. The output is an int32 scalar: the rank that joined
 * last. */
ROUNDEL_API roundel_status roundel_join(roundel_work** work);

/* These run one operation on a group of tensors. `inputs` has `count` tensors, and so does
 * `outputs` unless it is NULL. The other parameters and the errors are as above. Get the results
 * from roundel_work_output(). */
ROUNDEL_API roundel_status roundel_grouped_allreduce(const roundel_tensor* inputs,
                                                     const roundel_tensor* outputs, int32_t count,
                                                     const roundel_options* options,
                                                     roundel_work** work);
ROUNDEL_API roundel_status roundel_grouped_broadcast(const roundel_tensor* inputs,
                                                     const roundel_tensor* outputs, int32_t count,
                                                     const roundel_options* options,
                                                     roundel_work** work);
ROUNDEL_API roundel_status roundel_grouped_allgather(const roundel_tensor* inputs,
                                                     const roundel_tensor* outputs, int32_t count,
                                                     const roundel_options* options,
                                                     roundel_work** work);
ROUNDEL_API roundel_status roundel_grouped_reducescatter(const roundel_tensor* inputs,
                                                         const roundel_tensor* outputs,
                                                         int32_t count,
                                                         const roundel_options* options,
                                                         roundel_work** work);

/* Waits for at most `nanoseconds`; 0 polls. Sets `*ended` to 1 if the operation has ended, and to 0
 * otherwise. It returns ROUNDEL_OK even if the operation has failed: call roundel_work_wait() for
 * the operation's status. */
ROUNDEL_API roundel_status roundel_work_wait_for(roundel_work* work, int64_t nanoseconds,
                                                 int32_t* ended);
/* Waits, and returns the operation's status, such as ROUNDEL_MISMATCH or ROUNDEL_SHUTDOWN. Unless
 * `output` is NULL, it receives the (first) output, which is valid until the work is freed. */
ROUNDEL_API roundel_status roundel_work_wait(roundel_work* work, roundel_tensor* output);
/* Like roundel_work_wait(), but on a GPU it makes `stream`, a cudaStream_t, wait instead of the
 * stream in the options. */
ROUNDEL_API roundel_status roundel_work_wait_on(roundel_work* work, void* stream,
                                                roundel_tensor* output);
/* Like roundel_work_wait(), for output number `index` of a group, counted from 0. If the operation
 * has succeeded, it returns ROUNDEL_INVALID_ARGUMENT for an `index` out of range or a NULL
 * `output`. */
ROUNDEL_API roundel_status roundel_work_output(roundel_work* work, int32_t index,
                                               roundel_tensor* output);

/* Like roundel_work_wait(), for an alltoall. Points `*splits` at the number of rows that came from
 * each of the `*count` members. The array is valid until the work is freed. For any other operation
 * that succeeds, it returns ROUNDEL_OK and sets `*count` to 0. */
ROUNDEL_API roundel_status roundel_work_received_splits(roundel_work* work, const int64_t** splits,
                                                        int32_t* count);
/* Frees the handle, without cancelling the operation. NULL is allowed. */
ROUNDEL_API void roundel_work_free(roundel_work* work);

/* Allocates a tensor of `dtype`, with the `ndim` sizes in `shape`, in the arena: shared memory that
 * a host's ranks reduce without copies. `*tensor` is valid until `*buffer` is freed, also after
 * shutdown. Returns ROUNDEL_INVALID_ARGUMENT for a bad shape or dtype, or ROUNDEL_OUT_OF_MEMORY. */
ROUNDEL_API roundel_status roundel_empty(const int64_t* shape, int32_t ndim, int32_t dtype,
                                         roundel_tensor* tensor, roundel_buffer** buffer);
/* Frees a buffer from roundel_empty(). NULL is allowed. */
ROUNDEL_API void roundel_buffer_free(roundel_buffer* buffer);

/* On rank 0, these start and stop recording a Chrome trace in the file `path`. On other ranks they
 * do nothing. Starting returns ROUNDEL_INVALID_ARGUMENT if the file cannot be written. */
ROUNDEL_API roundel_status roundel_start_timeline(const char* path);
ROUNDEL_API roundel_status roundel_stop_timeline(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
