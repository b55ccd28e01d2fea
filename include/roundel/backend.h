/* What a plugin offers so that the engine can serve a kind of device; see docs/backends.md.
 *
 * The engine decides what runs, and in which order. The plugin carries that out on a private
 * stream. Later versions only add constants, and fields at the end of structs that begin with
 * `struct_size`.
 *
 * A *card* is the rank's device. A *team* is the ranks that run a collective together, like an
 * NCCL communicator. A *job* is a fused batch, or a step in making or ending a team. A *mark* is
 * like a CUDA event, and a *parcel* is a list of fused tensors. */
#ifndef ROUNDEL_BACKEND_H
#define ROUNDEL_BACKEND_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include "roundel/roundel.h"

#ifdef __cplusplus
extern "C" {
#endif

#define ROUNDEL_BACKEND_VERSION 2

/* One rank's use of one device. */
typedef struct roundel_card roundel_card;
/* A point in one of the program's streams. */
typedef struct roundel_mark roundel_mark;

/* Opaque to the engine, which only carries it between ranks. */
typedef struct roundel_token {
  char bytes[128];
} roundel_token;

/* Part of a tensor, aligned to its elements. A NULL output means that the bytes are dropped. */
typedef struct roundel_piece {
  const void* input;
  void* output;
  uint64_t bytes;
} roundel_piece;

/* Pieces that count as one array. None is empty. Ranks agree on the number and the sizes. */
typedef struct roundel_parcel {
  const roundel_piece* pieces;
  uint64_t count;
} roundel_parcel;

enum {
  /* Writes `*invitation`. It runs on the first rank of a new team. */
  ROUNDEL_JOB_INVITE = 0,
  /* Makes the team, from `*invitation`, `rank`, `size`, `buffer_bytes` and `reproducible`. */
  ROUNDEL_JOB_CONNECT = 1,
  /* Ends the team, once all earlier jobs have finished. */
  ROUNDEL_JOB_DISCONNECT = 2,
  /* One parcel. Under Adasum it has one piece. */
  ROUNDEL_JOB_ALLREDUCE = 3,
  /* A parcel for each rank: its share. Only this rank's outputs count. */
  ROUNDEL_JOB_REDUCESCATTER = 4,
  /* A parcel for each rank, which all get. Only this rank's inputs count. */
  ROUNDEL_JOB_SPREAD = 5,
  /* The inputs for each rank, and then the outputs from each rank. */
  ROUNDEL_JOB_ALLTOALL = 6
};

/* All ranks of a team start the same jobs in the same order. */
typedef struct roundel_job {
  size_t struct_size;
  int32_t kind;
  /* This rank's number for the team. */
  int32_t team;

  roundel_token* invitation; /* Valid until the job is enqueued, or abort() returns. */
  int32_t rank;
  int32_t size;
  uint64_t buffer_bytes; /* The least that any rank opened its card with. */
  int32_t reproducible;  /* No bit of a result may depend on an element's place in the job. */

  /* The job takes these over, and must not touch a tensor before they are reached. */
  roundel_mark* const* marks;
  uint64_t mark_count;
  const roundel_parcel* parcels;
  uint64_t parcel_count;

  /* Reductions, with the meaning that docs/collectives.md gives. Complex numbers come as floats. */
  int32_t dtype;
  int32_t wire_dtype; /* It differs under compression. */
  int32_t op;
  int32_t members; /* With those that have joined. Average divides by it. */
  double prescale;
  double postscale;
  const int32_t* positions; /* For Adasum: each rank's place among the members. */

  /* Since version 2, for an allreduce other than Adasum: on every rank, each piece is reduced in
   * place at the start of memory from allocate_registered(). */
  int32_t registered;
} roundel_job;

/* A function that fails returns its status, and last_error() then gives the cause.
 * Any thread may call any function, but only one at a time calls start(), poll() and abort().
 * None waits for a stream or another rank, or changes the thread's current device. */
typedef struct roundel_backend {
  size_t struct_size;
  /* The cause of this thread's last failure, and what to do about it. */
  const char* (*last_error)(void);

  /* Opens device `index` with a fusion buffer of `buffer_bytes`, and stores it in `*card`.
   * `*identity` names the physical device: ranks that get equal ones cannot be in one team. */
  roundel_status (*open)(int32_t index, uint64_t buffer_bytes, roundel_card** card,
                         roundel_token* identity);
  /* Frees `card`. Called once the engine and all memory that was allocated on the card are gone. */
  void (*close)(roundel_card* card);

  /* Stores in `*mark` the point after all that is now in `stream`. */
  roundel_status (*mark)(roundel_card* card, void* stream, roundel_mark** mark);
  /* Frees a mark that no job has taken over. */
  void (*drop_mark)(roundel_card* card, roundel_mark* mark);
  /* Makes `stream` wait for the card's first `jobs` jobs, which have already been enqueued. */
  roundel_status (*follow)(roundel_card* card, void* stream, uint64_t jobs);

  /* Stores the address of `bytes` of device memory in `*data`. Jobs that start later may use it. */
  roundel_status (*allocate)(roundel_card* card, uint64_t bytes, void** data);
  /* Frees `data`, from allocate(), after the work now in `*stream`. If `stream` is NULL, it frees
   * it after the jobs enqueued so far. */
  void (*release)(roundel_card* card, void* data, void* const* stream);

  /* Starts enqueuing a copy of `*job`. The job before it has been enqueued. */
  roundel_status (*start)(roundel_card* card, const roundel_job* job);
  /* Stores how many jobs have been enqueued so far in `*enqueued`, and how many the device has
   * finished in `*finished`. Once any job or team has failed, it returns an error. */
  roundel_status (*poll)(roundel_card* card, uint64_t* enqueued, uint64_t* finished);
  /* Ends all jobs and teams, within a few seconds. Streams that follow an unfinished job must fail,
   * and not go on with its output. */
  void (*abort)(roundel_card* card);

  /* Stores in `*data` the address of `bytes` of device memory, for which `registered` jobs are
   * faster. Any stream and any other job may use it too. If this fails, the program gets none.
   * Since version 2. It may be NULL if `release_registered` is too. */
  roundel_status (*allocate_registered)(roundel_card* card, uint64_t bytes, void** data);
  /* Frees memory from `allocate_registered`. Unlike the other functions, it may wait for the
   * device. Since version 2. */
  void (*release_registered)(roundel_card* card, void* data);
  /* Called in a new thread, which then calls the program's allocator. It makes the device current
   * there, and keeps that thread's calls from spoiling a graph that the program is capturing.
   * Since version 2. It may be NULL. */
  roundel_status (*prepare_thread)(roundel_card* card);
} roundel_backend;

/* The only symbol that a plugin exports. Returns its functions, or NULL if it cannot serve
 * `version`, the engine's ROUNDEL_BACKEND_VERSION. */
ROUNDEL_API const roundel_backend* roundel_backend_for(int32_t version);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
