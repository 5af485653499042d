// copy_rows: gathers and scatters rows of words. top_k: each row's k largest entries.
//
// Shapes  copy_rows  See CopyRowsOp in src/graph/ops.ts.
//         top_k      x [rows, width] to [rows, k] pairs of column and value, k <= min(MAX_TOP_K, width).
// Work    copy_rows  Rows are divided along x, and y picks COPY_WORDS columns.
//         top_k      Row x.
// Bound   Reading each row once.
// Oracle  src/graph/reference/select.ts.

#include "largest.h"

static void copy_rows(const void* params, const Task* task) {
  const CopyRowsParams* p = params;
  const size_t first = (size_t)task->y * COPY_WORDS, words = smaller(COPY_WORDS, p->width - first);
  const Range rows = share_of(task, p->count);
  for (size_t i = rows.begin; i < rows.end; i++) {
    const int64_t from = p->fromIndexed ? p->fromIndices[i] : (int64_t)i;
    const int64_t to = p->toIndexed ? p->toIndices[i] : (int64_t)i;
    if (from < 0 || to < 0) continue;
    memcpy(p->to + (size_t)to * p->toStride + p->toColumn + first,
           p->from + (size_t)from * p->fromStride + p->fromColumn + first, words * sizeof(uint32_t));
  }
}

static void top_k(const void* params, const Task* task) {
  const TopKParams* p = params;
  write_largest(p->x + (size_t)task->x * p->width, p->width, p->k, p->out + task->x * 2 * p->k);
}
