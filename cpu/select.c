// copy_rows: gathers and scatters rows of words. top_k: each row's k largest entries.
//
// Shapes  copy_rows  See CopyRowsOp in src/graph/ops.ts.
//         top_k      x [rows, width] to [rows, k] pairs of column and value, k <= min(MAX_TOP_K, width).
// Work    copy_rows  Rows are divided along x, and y picks COPY_WORDS columns.
//         top_k      Row x. Keeps a sorted list, and skips each run of entries whose largest cannot enter it.
// Bound   Reading each row once.
// Oracle  src/graph/reference/select.ts.

#include "functions.h"

enum { SKIP_RUN = 128 };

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
  const int32_t* x = (const int32_t*)p->x + (size_t)task->x * p->width;
  const size_t k = p->k;
  struct {
    int32_t rank;
    uint32_t column;
  } best[MAX_TOP_K];
  for (size_t i = 0; i < k; i++) best[i].rank = INT32_MIN;

  for (size_t begin = 0; begin < p->width; begin += SKIP_RUN) {
    const size_t end = smaller(begin + SKIP_RUN, p->width);
    int32_t largest = INT32_MIN;
    for (size_t i = begin; i < end; i++) largest = rank_of(x[i]) > largest ? rank_of(x[i]) : largest;
    for (size_t i = begin; i < end && largest > best[k - 1].rank; i++) {
      const int32_t rank = rank_of(x[i]);
      if (rank <= best[k - 1].rank) continue;
      size_t at = k - 1;
      for (; at > 0 && best[at - 1].rank < rank; at--) best[at] = best[at - 1];
      best[at].rank = rank;
      best[at].column = (uint32_t)i;
    }
  }
  uint32_t* out = p->out + task->x * 2 * k;
  for (size_t i = 0; i < k; i++) {
    out[2 * i] = best[i].column;
    out[2 * i + 1] = (uint32_t)x[best[i].column];
  }
}
