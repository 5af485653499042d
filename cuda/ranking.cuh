// Scores as integers that order as topK and sample do: the zeros tie, and a NaN is above every number.
#pragma once

#include "common.cuh"

// A rank, then a column counted downwards, so that no two are equal. Above 0, which stands for no entry.
using Key = unsigned long long;

MF_DEVICE uint32_t rankOf(float value) {
  const uint32_t bits = __float_as_uint(value) == 0x80000000u ? 0 : __float_as_uint(value);
  return isnan(value) ? 0xffffffffu : bits >> 31 ? ~bits : bits | 0x80000000u;
}

MF_DEVICE Key keyOf(float value, uint32_t column) {
  return Key(rankOf(value)) << 32 | (0xfffffffeu - column);
}
MF_DEVICE uint32_t columnOf(Key key) { return 0xfffffffeu - uint32_t(key); }
MF_DEVICE uint32_t rankIn(Key key) { return key >> 32; }

// The inverse of rankOf, but for the sign of a zero and the payload of a NaN.
MF_DEVICE float valueOf(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank); }

struct Largest {
  MF_DEVICE static Key of(Key a, Key b) { return max(a, b); }

  MF_DEVICE static Key overWarp(Key key) {
    const uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(key >> 32));
    return Key(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? uint32_t(key) : 0);
  }
};

struct Sum {
  MF_DEVICE static Key of(Key a, Key b) { return a + b; }

  // In three parts, each of which has room for its carries.
  MF_DEVICE static Key overWarp(Key value) {
    const auto part = [&](int shift) {
      return Key(__reduce_add_sync(ALL_LANES, uint32_t(value >> shift) & 0x3fffff)) << shift;
    };
    return part(0) + part(22) + part(44);
  }
};

// Combines a value from every thread of a block, in all of them. Successive calls must alternate `turn`.
template <int THREADS, typename Combine>
MF_DEVICE Key reduceBlock(Key value, int turn) {
  __shared__ Key warps[2][THREADS / 32];
  value = Combine::overWarp(value);
  if (laneId() == 0) warps[turn % 2][threadIdx.x / 32] = value;
  __syncthreads();
  return Combine::overWarp(laneId() < THREADS / 32 ? warps[turn % 2][laneId()] : 0);
}

// Thread r gets the r-th largest of keyAt(begin) … keyAt(end - 1), for r < k. Keys past the first TOP_K_SLICE
// are read again by the thread that had the last one found.
template <int THREADS, typename KeyAt>
MF_DEVICE Key findLargest(int begin, int end, int k, KeyAt keyAt) {
  Key held[TOP_K_SLICE / THREADS];
#pragma unroll
  for (int i = 0; i < TOP_K_SLICE / THREADS; i++) {
    const int at = begin + i * THREADS + threadIdx.x;
    held[i] = keyAt(min(at, end - 1));
  }
  const auto bestBelow = [&](Key ceiling) {
    Key best = 0;
    const auto consider = [&](Key key) { best = key < ceiling ? max(best, key) : best; };
#pragma unroll
    for (const Key key : held) consider(key);
    for (int at = begin + TOP_K_SLICE + threadIdx.x; at < end; at += THREADS) consider(keyAt(at));
    return best;
  };
  Key best = bestBelow(~0ull), own = 0;
  for (int rank = 0; rank < k; rank++) {
    const Key largest = reduceBlock<THREADS, Largest>(best, rank);
    if (threadIdx.x == rank) own = largest;
    if (best == largest && rank + 1 < k) best = bestBelow(largest);
  }
  return own;
}
