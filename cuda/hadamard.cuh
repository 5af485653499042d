// The unnormalised 1024-point Sylvester transform. A warp holds a group of 128 as one float4 per lane.
#pragma once

#include "layout.cuh"

constexpr float HADAMARD_SCALE = 1.0f / 32.0f;

// The seven stages within a group.
MF_DEVICE float4 transformGroup(float4 v) {
  const float a = v.x + v.y, b = v.x - v.y, c = v.z + v.w, d = v.z - v.w;
  v = {a + c, b + d, a - c, b - d};
#pragma unroll
  for (int span = 1; span < 32; span *= 2) {
    const float4 other = {__shfl_xor_sync(ALL_LANES, v.x, span), __shfl_xor_sync(ALL_LANES, v.y, span),
                          __shfl_xor_sync(ALL_LANES, v.z, span), __shfl_xor_sync(ALL_LANES, v.w, span)};
    v = fma4(v, laneId() & span ? -1.0f : 1.0f, other);
  }
  return v;
}

// A block of eight warps transforms one chunk, with the least latency. Includes a __syncthreads().
MF_DEVICE float4 transformInBlock(float4 v) {
  __shared__ float4 groups[CHUNK_GROUPS][32];
  const int warp = warpId();
  groups[warp][laneId()] = transformGroup(v);
  __syncthreads();
  float4 sum = splat4(0.0f);
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++)
    sum = fma4(groups[i][laneId()], __popc(i & warp) % 2 ? -1.0f : 1.0f, sum);
  return sum;
}

// One warp transforms one chunk, with the least work.
MF_DEVICE void transformInWarp(float4 (&v)[CHUNK_GROUPS]) {
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = transformGroup(v[i]);
#pragma unroll
  for (int span = 1; span < CHUNK_GROUPS; span *= 2) {
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) {
      if (i & span) continue;
      const float4 first = v[i];
      v[i] = fma4(v[i + span], 1.0f, first);
      v[i + span] = fma4(v[i + span], -1.0f, first);
    }
  }
}
