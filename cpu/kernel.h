// What the host and the kernels know of each other.

#ifndef MLXFAST_CPU_KERNEL_H
#define MLXFAST_CPU_KERNEL_H

#include <stddef.h>
#include <stdint.h>

// One cell of a launch's grid. Any thread may run it, at the same time as any other cell.
typedef struct {
  uint32_t x, y, z;
  const uint32_t* grid;
  // The launch's shared_bytes, aligned to a page. It holds whatever the thread's last task left.
  void* scratch;
} Task;

typedef struct {
  const char* name;
  size_t params_bytes;
  void (*run)(const void* params, const Task* task);
} Kernel;

// variant.c, compiled once for each instruction set. A null name ends a table.
extern const Kernel kernels_avx512vnni[], kernels_avx2[], kernels_neon[], kernels_portable[];

typedef struct {
  size_t begin, end;
} Range;

// The task's part of `count` items that are divided evenly along the grid's x.
static inline Range share_of(const Task* task, size_t count) {
  return (Range){count * task->x / task->grid[0], count * (task->x + 1) / task->grid[0]};
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

#endif
