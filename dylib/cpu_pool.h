// Threads that walk a list of launches together.

#ifndef MLXFAST_CPU_POOL_H
#define MLXFAST_CPU_POOL_H

#include "../cpu/kernel.h"
#include "abi.h"

typedef struct {
  const Kernel* kernel;
  uint32_t grid[3];
  _Alignas(void*) unsigned char params[MF_MAX_BINDINGS * sizeof(void*) + MF_MAX_SCALARS * sizeof(uint32_t)];
} Launch;

typedef struct Pool Pool;

// `threads` counts the caller of pool_run. Returns 0 or an errno value.
int pool_create(uint32_t threads, Pool** pool);
void pool_destroy(Pool* pool);

// Runs the launches in order, and returns when the last has ended. Thread i's tasks get the scratch at
// scratch + i * scratch_stride.
void pool_run(Pool* pool, const Launch* launches, size_t count, char* scratch, size_t scratch_stride);

#endif
