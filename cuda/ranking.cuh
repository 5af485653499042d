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

// Thread r gets the r-th largest of keyAt(begin) … keyAt(end - 1), for r < k, or 0 if there are too few. The
// keys are dealt into MAX_TOP_K hands. At least k are as large as the k-th largest of the hands' best, and
// mostly few more, so only those are ranked. They go on with each further TOP_K_SLICE of keys.
template <int THREADS, typename KeyAt>
MF_DEVICE Key findLargest(int begin, int end, int k, KeyAt keyAt) {
  constexpr int HELD = TOP_K_SLICE / THREADS, HAND = THREADS / MAX_TOP_K;
  __shared__ Key bests[MAX_TOP_K], listed[TOP_K_SLICE + MAX_TOP_K], ranked[MAX_TOP_K], floor;
  __shared__ int count;
  Key own = 0;
  for (; begin < end; begin += TOP_K_SLICE) {
    Key held[HELD + 1] = {own}, best = own;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int at = begin + i * THREADS + threadIdx.x;
      const Key key = keyAt(min(at, end - 1));
      best = max(best, held[1 + i] = at < end ? key : 0);
    }
    if (k == 1) {
      own = reduceBlock<THREADS, Largest>(best, 0);
      __syncthreads();
      own = threadIdx.x == 0 ? own : 0;
      continue;
    }
#pragma unroll
    for (int step = 1; step < HAND; step *= 2) best = max(best, __shfl_xor_sync(ALL_LANES, best, step));
    if (threadIdx.x % HAND == 0) bests[threadIdx.x / HAND] = best;
    if (threadIdx.x < MAX_TOP_K) ranked[threadIdx.x] = 0;
    if (threadIdx.x == 0) floor = 1, count = 0;
    __syncthreads();
    int above = 0;
#pragma unroll
    for (int i = 0; i < MAX_TOP_K; i += HAND) above += bests[i + threadIdx.x % HAND] > best;
#pragma unroll
    for (int step = 1; step < HAND; step *= 2) above += __shfl_xor_sync(ALL_LANES, above, step);
    if (above == k - 1 && best > 0 && threadIdx.x % HAND == 0) floor = best;
    __syncthreads();
#pragma unroll
    for (const Key key : held) {
      if (key >= floor) listed[atomicAdd(&count, 1)] = key;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += THREADS) {
      int rank = 0;
      for (int other = 0; other < count; other++) rank += listed[other] > listed[i];
      if (rank < k) ranked[rank] = listed[i];
    }
    __syncthreads();
    own = threadIdx.x < k ? ranked[threadIdx.x] : 0;
  }
  return own;
}
