// pick_rows: out[i] = x[picks[i]]. top_k: each row's k largest entries.
//
// Shapes  x [rows, width]. top_k writes [rows, k] pairs of column and value, k <= min(MAX_TOP_K, width).
// Work    Row x. top_k keeps a sorted list, and skips each run of entries whose largest cannot enter it.
// Bound   Reading the row once.
// Oracle  src/graph/reference/select.ts.

#include "vector.h"

enum { SKIP_RUN = 128 };

static void pick_rows(const void* params, const Task* task) {
  const PickRowsParams* p = params;
  const size_t width = p->width;
  memcpy(p->out + task->x * width, p->x + (size_t)p->picks[task->x] * width, width * sizeof(float));
}

// An integer that orders as the float does. The zeros are equal, and so are all NaNs, at the top.
INLINE int32_t rank_of(int32_t bits) {
  const int32_t magnitude = bits & INT32_MAX;
  return magnitude > 0x7f800000 ? INT32_MAX : bits < 0 ? -magnitude : magnitude;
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
