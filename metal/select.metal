// select: copying rows, and each row's k largest entries. Argmax is k = 1.
//
// Shapes  copy_rows: as CopyRowsOp gives them. top_k: x [rows, width] f32, partials [rows, slices, k] of
//         (rank, column), out [rows, k] of (column, value). slices is at most LANES.
// Work    copy_rows: a threadgroup moves COPY_WORDS of a row, a word at a time, as rows have no alignment.
//         top_k: see largest.h.
// Bound   Launch latency: 4 bytes and about 10 operations for each entry, and three sums across lanes for
//         each of k entries at each level.
// Oracle  The reference copyRows and topK.

#include "largest.h"

kernel void copy_rows(COPY_ROWS_ARGUMENTS, POSITION) {
  int source = p.fromIndexed != 0 ? fromIndices[group.y] : int(group.y);
  int target = p.toIndexed != 0 ? toIndices[group.y] : int(group.y);
  if (source < 0 || target < 0) return;
  from += ulong(source) * ulong(p.fromStride) + ulong(p.fromColumn);
  to += ulong(target) * ulong(p.toStride) + ulong(p.toColumn);
  uint end = min((group.x + 1) * COPY_WORDS, p.width);
  for (uint i = group.x * COPY_WORDS + simd_index * LANES + lane; i < end; i += THREADS) to[i] = from[i];
}

kernel void top_k_slices(TOP_K_ARGUMENTS, POSITION) {
  threadgroup uint2 lists[SIMDS * MAX_TOP_K];
  device uint2* merged = (device uint2*)partials + (group.y * p.slices + group.x) * p.k;
  list_slice((device const uint*)x + group.y * p.width, p.width, group.x, p.slices, p.k, lists, merged,
             simd_index, lane);
}

kernel void top_k_merge(TOP_K_ARGUMENTS, POSITION) {
  uint row = group.x;
  device const uint2* lists = (device const uint2*)partials + row * p.slices * p.k;
  merge_slices((device const uint*)x + row * p.width, lists, p.k, p.slices, p.k, out + 2 * row * p.k, lane);
}
