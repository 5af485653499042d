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

struct Largest {
  MF_DEVICE static Key overWarp(Key key) {
    const uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(key >> 32));
    return Key(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? uint32_t(key) : 0);
  }
};

struct Sum {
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
