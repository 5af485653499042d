// select: copying rows, and each row's k largest entries. Argmax is k = 1.
//
// Shapes  copy_rows: as CopyRowsOp gives them. top_k: x [rows, width] f32, partials [rows, slices, k] of
//         (rank, column), out [rows, k] of (column, value). slices is at most LANES.
// Work    copy_rows: a threadgroup moves COPY_WORDS of a row, a word at a time, as rows have no alignment.
//         top_k_slices: each thread finds the best of its columns. A SIMD-group takes the best of its lanes
//         k times, and only the winning lane looks again. Sorted lists are then merged with a lane on each:
//         the threadgroup's eight, and in top_k_merge the row's slices. Entries compare as integers.
// Bound   Launch latency: 4 bytes and about 10 operations for each entry, and three sums across lanes for
//         each of k entries at each level.
// Oracle  The reference copyRows and topK.

#include "ranks.h"

kernel void copy_rows(COPY_ROWS_ARGUMENTS, POSITION) {
  int source = p.fromIndexed != 0 ? fromIndices[group.y] : int(group.y);
  int target = p.toIndexed != 0 ? toIndices[group.y] : int(group.y);
  if (source < 0 || target < 0) return;
  from += ulong(source) * ulong(p.fromStride) + ulong(p.fromColumn);
  to += ulong(target) * ulong(p.toStride) + ulong(p.toColumn);
  uint end = min((group.x + 1) * COPY_WORDS, p.width);
  for (uint i = group.x * COPY_WORDS + simd_index * LANES + lane; i < end; i += THREADS) to[i] = from[i];
}

// The best of columns `first`, `first + stride` and so on. If `bounded`, the best that comes after `bound`.
INLINE uint2 best_of_columns(device const uint* row, uint first, uint stride, uint width, bool bounded,
                             uint2 bound) {
  uint2 best = no_entry();
  for (uint column = first; column < width; column += stride) {
    uint rank = rank_of(row[column]);
    bool eligible = !bounded || rank < bound.x || (rank == bound.x && column > bound.y);
    if (eligible && rank > best.x) best = uint2(rank, column);
  }
  return best;
}

kernel void top_k_slices(TOP_K_ARGUMENTS, POSITION) {
  threadgroup uint2 lists[SIMDS * MAX_TOP_K];
  device const uint* row = (device const uint*)x + group.y * p.width;
  uint first = group.x * THREADS + simd_index * LANES + lane;
  uint stride = p.slices * THREADS;

  uint2 own = best_of_columns(row, first, stride, p.width, false, no_entry());
  for (uint i = 0; i < p.k; i++) {
    uint2 best = best_of_lanes(own);
    if (lane == 0) lists[simd_index * MAX_TOP_K + i] = best;
    if (i + 1 < p.k && own.x != 0 && own.y == best.y)
      own = best_of_columns(row, first, stride, p.width, true, best);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (simd_index != 0) return;

  device uint2* merged = (device uint2*)partials + (group.y * p.slices + group.x) * p.k;
  uint taken = 0;
  for (uint i = 0; i < p.k; i++) {
    uint2 head = no_entry();
    if (lane < SIMDS) head = lists[lane * MAX_TOP_K + taken];
    uint2 best = best_of_lanes(head);
    if (head.y == best.y) taken++;
    if (lane == 0) merged[i] = best;
  }
}

kernel void top_k_merge(TOP_K_ARGUMENTS, POSITION) {
  uint row = group.x;
  device const uint2* lists = (device const uint2*)partials + row * p.slices * p.k;
  uint taken = 0;
  for (uint i = 0; i < p.k; i++) {
    uint2 head = no_entry();
    if (lane < p.slices) head = lists[lane * p.k + taken];
    uint2 best = best_of_lanes(head);
    if (head.y == best.y) taken++;
    if (lane == 0) {
      out[2 * (row * p.k + i)] = best.y;
      out[2 * (row * p.k + i) + 1] = ((device const uint*)x)[row * p.width + best.y];
    }
  }
}
