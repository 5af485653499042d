// Floats as integers that compare in the same order, and entries of (rank, column).

#pragma once

#include "common.h"

// Orders floats as TopKOp does. No float has rank 0, which stands for no entry.
INLINE uint rank_of(uint bits) {
  uint size = bits & 0x7FFFFFFFu;
  if (size > 0x7F800000u) return 0xFFFFFFFFu;
  return bits == size ? 0x80000000u + size : 0x80000000u - size;
}

INLINE float value_of(uint rank) {
  return as_type<float>(rank >= 0x80000000u ? rank - 0x80000000u : (0x80000000u - rank) | 0x80000000u);
}

INLINE uint2 no_entry() { return uint2(0u, 0xFFFFFFFFu); }

INLINE uint2 best_of_lanes(uint2 entry) {
  uint rank = simd_max(entry.x);
  uint column = simd_min(entry.x == rank ? entry.y : 0xFFFFFFFFu);
  return uint2(rank, column);
}
