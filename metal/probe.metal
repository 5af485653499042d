// probe: reads a buffer once, to measure the bandwidth that the other kernels are compared with.
//
// Shapes  data [256 * kibibytes] u32.
// Work    A threadgroup reads PROBE_KIBIBYTES, 16 bytes a thread at a time: one operation for each word.
// Bound   Memory bandwidth.

#include "common.h"

kernel void probe(PROBE_ARGUMENTS, POSITION) {
  uint count = min(p.kibibytes - group.x * PROBE_KIBIBYTES, uint(PROBE_KIBIBYTES)) * 64;
  device const uint4* words = (device const uint4*)data + ulong(group.x) * ulong(PROBE_KIBIBYTES * 64);
  uint4 folded = uint4(0u);
  for (uint i = simd_index * LANES + lane; i < count; i += THREADS) folded ^= words[i];
  // A store that could happen keeps the loads alive.
  if ((folded.x ^ folded.y ^ folded.z ^ folded.w) == 0x9E3779B9u) sink[0] = lane;
}
