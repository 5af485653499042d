// A row's k largest entries, which top-k and the sampler both report.
//
// Each thread finds the best of its columns. A SIMD-group takes the best of its lanes k times, and only the
// winning lane looks again. Sorted lists are then merged with a lane on each: the threadgroup's eight, and in
// a later launch those of the row's slices, of which there are at most LANES. Entries compare as integers.

#pragma once

#include "ranks.h"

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

// The next entry in the merge of `count` sorted lists, which begin `stride` apart. `taken` counts the entries
// that have come from this lane's list.
template <typename Pointer>
INLINE uint2 next_merged(Pointer lists, uint stride, uint count, thread uint& taken, uint lane) {
  uint2 head = no_entry();
  if (lane < count) head = lists[lane * stride + taken];
  uint2 best = best_of_lanes(head);
  if (head.y == best.y) taken++;
  return best;
}

// A threadgroup finds the k best entries of its slice. `lists` is SIMDS * k long.
INLINE void list_slice(device const uint* row, uint width, uint slice, uint slices, uint k,
                       threadgroup uint2* lists, device uint2* merged, uint simd_index, uint lane) {
  uint first = slice * THREADS + simd_index * LANES + lane;
  uint stride = slices * THREADS;
  uint2 own = best_of_columns(row, first, stride, width, false, no_entry());
  for (uint i = 0; i < k; i++) {
    uint2 best = best_of_lanes(own);
    if (lane == 0) lists[simd_index * k + i] = best;
    if (i + 1 < k && own.x != 0 && own.y == best.y)
      own = best_of_columns(row, first, stride, width, true, best);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (simd_index != 0) return;

  uint taken = 0;
  for (uint i = 0; i < k; i++) {
    uint2 best = next_merged(lists, k, SIMDS, taken, lane);
    if (lane == 0) merged[i] = best;
  }
}

// A SIMD-group merges the slices' lists, which begin `stride` apart, into k (column, value) pairs.
INLINE void merge_slices(device const uint* row, device const uint2* lists, uint stride, uint slices, uint k,
                         device uint* pairs, uint lane) {
  uint taken = 0;
  for (uint i = 0; i < k; i++) {
    uint2 best = next_merged(lists, stride, slices, taken, lane);
    if (lane == 0) {
      pairs[2 * i] = best.y;
      pairs[2 * i + 1] = row[best.y];
    }
  }
}
