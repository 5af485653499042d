// Fills the calling thread's scratch with NaN before each program, so that a kernel which reads what it has
// not written gives a wrong result.

#include <string.h>

#include "../../dylib/cpu_pool.h"

void __real_pool_run(Pool* pool, const Launch* launches, size_t count, char* scratch, size_t stride);

void __wrap_pool_run(Pool* pool, const Launch* launches, size_t count, char* scratch, size_t stride) {
  if (stride > 0) memset(scratch, 0xff, stride);
  __real_pool_run(pool, launches, count, scratch, stride);
}
