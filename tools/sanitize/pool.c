// pool none|race: drives the CPU's thread pool, for TSan. Each launch adds up all that the one before wrote.
// With `race`, a launch reads what it writes, which must be reported.

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../../dylib/cpu_pool.h"

enum { TASKS = 11, LAUNCHES = 40, RUNS = 60, SCRATCH = 64 };

typedef struct {
  const uint32_t* from;
  uint32_t* to;
} Params;

static void add(const void* params, const Task* task) {
  const Params* p = params;
  volatile uint32_t* sum = task->scratch;
  *sum = task->x;
  for (size_t i = 0; i < TASKS; i++) *sum += p->from[i];
  // Lets other threads claim tasks, however few cores there are.
  if (task->x == 0) usleep(1);
  p->to[task->x] = *sum;
}

static int run_on(uint32_t threads, int racing) {
  static const Kernel kernel = {"add", sizeof(Params), add};
  static _Alignas(uint32_t) char scratch[32 * SCRATCH];
  uint32_t banks[2][TASKS] = {0}, total = 0;
  Launch launches[LAUNCHES + 1] = {0};
  for (size_t i = 0; i < LAUNCHES; i++) {
    // The launch in the middle has no tasks.
    Launch* launch = launches + i + (i >= LAUNCHES / 2);
    *launch = (Launch){.kernel = &kernel, .grid = {TASKS, 1, 1}};
    memcpy(launch->params, &(Params){banks[i % 2], banks[(i + !racing) % 2]}, sizeof(Params));
  }
  Pool* pool;
  if (pool_create(threads, &pool)) return 1;
  int wrong = 0;
  for (int run = 0; run < RUNS; run++) {
    // Long enough, now and then, for the threads to fall asleep.
    usleep(run % 4 * 700);
    pool_run(pool, launches, LAUNCHES + 1, scratch, SCRATCH);
    for (size_t i = 0; i < LAUNCHES; i++) total = TASKS * total + TASKS * (TASKS - 1) / 2;
    uint32_t sum = 0;
    for (size_t i = 0; i < TASKS; i++) sum += banks[0][i];
    wrong |= sum != total;
  }
  pool_destroy(pool);
  if (wrong) fprintf(stderr, "pool: %u threads gave a wrong sum.\n", threads);
  return wrong;
}

int main(int argc, char** argv) {
  const int racing = argc > 1 && strcmp(argv[1], "race") == 0;
  return run_on(2, racing) || run_on(3, racing) || run_on(19, racing);
}
