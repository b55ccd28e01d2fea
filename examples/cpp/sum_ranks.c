/* Sums the ranks' numbers through the C ABI.
 *
 *   roundelrun -np 3 ./sum_ranks
 */

#include <stdio.h>
#include <stdlib.h>

#include "roundel/roundel.h"

static void check(roundel_status status) {
  if (status == ROUNDEL_OK) return;
  fprintf(stderr, "%s\n", roundel_last_error());
  exit(1);
}

int main(void) {
  int32_t rank = 0;
  check(roundel_init());
  check(roundel_rank(&rank));

  int32_t sum = rank;
  const roundel_tensor scalar = {.data = &sum, .dtype = ROUNDEL_INT32, .device_type = ROUNDEL_CPU};
  roundel_options options = ROUNDEL_OPTIONS_INIT;
  options.op = ROUNDEL_SUM;
  roundel_work* work = NULL;
  check(roundel_allreduce(&scalar, NULL, &options, &work));
  check(roundel_work_wait(work, NULL));
  roundel_work_free(work);

  if (rank == 0) printf("the ranks add up to %d\n", sum);
  check(roundel_shutdown());
  return 0;
}
