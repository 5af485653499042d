// A row's largest entries, which top_k and sample both report.

#pragma once

#include "functions.h"

enum { SKIP_RUN = 128 };

// Writes k (column, value) pairs. It keeps a sorted list, and skips each run of entries whose largest cannot
// enter it.
static void write_largest(const float* row, size_t width, size_t k, uint32_t* out) {
  const int32_t* x = (const int32_t*)row;
  struct {
    int32_t rank;
    uint32_t column;
  } best[MAX_TOP_K];
  for (size_t i = 0; i < k; i++) best[i].rank = INT32_MIN;

  for (size_t begin = 0; begin < width; begin += SKIP_RUN) {
    const size_t end = smaller(begin + SKIP_RUN, width);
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
  for (size_t i = 0; i < k; i++) {
    out[2 * i] = best[i].column;
    out[2 * i + 1] = (uint32_t)x[best[i].column];
  }
}
