/* A program and a back end, as binaries of ABI version 1 hold them. Never change this file. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

struct Tensor {
  void* data;
  const int64_t* shape;
  int32_t ndim, dtype, device_type, device_index;
};

struct Options {
  size_t struct_size;
  const char* name;
  double prescale, postscale;
  int32_t op, root;
  const void *ranks, *splits;
  int32_t rank_count, split_count;
  int64_t compression;
  void* stream;
};

struct Backend {
  size_t struct_size;
  const char* (*last_error)(void);
  int32_t (*open)(void);
  void (*others[9])(void);
};

int32_t roundel_init(void);
int32_t roundel_allreduce(const struct Tensor*, const struct Tensor*, const struct Options*,
                          void**);
int32_t roundel_work_wait(void*, struct Tensor*);
const char* roundel_last_error(void);

static const char* last_error(void) { return "the old back end has no card"; }
static int32_t open_card(void) { return 7; }

const struct Backend* roundel_backend_for(int32_t version) {
  static const struct Backend backend = {sizeof backend, last_error, open_card, {NULL}};
  return version == 1 ? &backend : NULL;
}

int main(void) {
  float value = 3;
  struct Tensor tensor = {.data = &value, .dtype = 11, .device_type = 1};
  const struct Options options = {sizeof options, .prescale = 1, .postscale = 5, .op = 1};
  void* work = NULL;
  if (roundel_init() || roundel_allreduce(&tensor, NULL, &options, &work) ||
      roundel_work_wait(work, NULL)) {
    return puts(roundel_last_error());
  }
  tensor.device_type = 2;
  const int32_t status = roundel_allreduce(&tensor, NULL, &options, &work);
  printf("%g, %d: %s\n", value, status, roundel_last_error());
  return 0;
}
