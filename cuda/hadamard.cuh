// The unnormalised Sylvester transform of BLOCK points, a chunk of K_TILE at a time. A warp holds a group of
// 128 as one float4 per lane. A BLOCK of 1 transforms nothing.
#pragma once

#include "layout.cuh"

template <int BLOCK>
constexpr float HADAMARD_SCALE = BLOCK == 512    ? 0.04419417382415922f
                                 : BLOCK == 1024 ? 1.0f / 32.0f
                                 : BLOCK == 2048 ? 0.02209708691207961f
                                 : BLOCK == 4096 ? 1.0f / 64.0f
                                                 : 1.0f;

// The chunks that a block spans, and the groups of a chunk that it mixes.
template <int BLOCK>
constexpr int BLOCK_CHUNKS = BLOCK > K_TILE ? BLOCK / K_TILE : 1;
template <int BLOCK>
constexpr int MIXED_GROUPS = BLOCK < K_TILE ? BLOCK / GROUP : CHUNK_GROUPS;

// The column that is read for `at`. A matrix is padded with zero weights, which need only finite inputs, so
// the padding of a row repeats its start.
template <int BLOCK>
MF_DEVICE int wrapped(int at, int width) {
  return BLOCK >= K_TILE || at < width ? at : at % width;
}

// Entry (row, column) of Sylvester's matrix.
MF_DEVICE float sylvester(int row, int column) { return __popc(row & column) % 2 ? -1.0f : 1.0f; }

// The stages between a block's chunks, for chunk `mine` of a row. `chunk(i)` is the thread's part of the
// i-th.
template <int BLOCK, typename Chunk>
MF_DEVICE float4 acrossChunks(int mine, Chunk chunk) {
  float4 sum = chunk(0);
#pragma unroll
  for (int i = 1; i < BLOCK_CHUNKS<BLOCK>; i++) sum = fma4(chunk(i), sylvester(i, mine), sum);
  return sum;
}

// The prologue of that name without its gain. A warp holds one head.
MF_DEVICE float4 gatedHeadNorm(float4 v, float4 gate, float epsilon) {
  return v * silu(gate) * rsqrtf(sumLanes(dot4(v, v)) / DELTA_HEAD + epsilon);
}

// The two stages between a lane's four entries.
MF_DEVICE float4 mixQuad(float4 v) {
  const float a = v.x + v.y, b = v.x - v.y, c = v.z + v.w, d = v.z - v.w;
  return {a + c, b + d, a - c, b - d};
}

// The stage between lanes that are `span` apart.
MF_DEVICE float mixLanes(float v, int span) {
  return fmaf(v, laneId() & span ? -1.0f : 1.0f, __shfl_xor_sync(ALL_LANES, v, span));
}

MF_DEVICE float4 mixLanes(float4 v, int span) {
  return {mixLanes(v.x, span), mixLanes(v.y, span), mixLanes(v.z, span), mixLanes(v.w, span)};
}

// The seven stages within a group.
MF_DEVICE float4 transformGroup(float4 v) {
  v = mixQuad(v);
#pragma unroll
  for (int span = 1; span < 32; span *= 2) v = mixLanes(v, span);
  return v;
}

// A block of eight warps transforms one chunk, with the least latency. Includes a __syncthreads().
template <int BLOCK>
MF_DEVICE float4 transformInBlock(float4 v) {
  if constexpr (BLOCK == 1) {
    __syncthreads();
    return v;
  } else {
    constexpr int MIXED = MIXED_GROUPS<BLOCK>;
    __shared__ float4 groups[CHUNK_GROUPS][32];
    const int warp = threadIdx.x / 32, first = MIXED < CHUNK_GROUPS ? warp & -MIXED : 0;
    groups[warp][laneId()] = transformGroup(v);
    __syncthreads();
    float4 parts[MIXED];
#pragma unroll
    for (int i = 0; i < MIXED; i++) parts[i] = groups[first + i][laneId()];
#pragma unroll
    for (int span = 1; span < MIXED; span *= 2) {
#pragma unroll
      for (int i = 0; i < MIXED; i += 2 * span)
        parts[i] = fma4(parts[i + span], warp & span ? -1.0f : 1.0f, parts[i]);
    }
    return parts[0];
  }
}

// The stage between groups that are `span` apart.
MF_DEVICE void mixGroups(float4 (&v)[CHUNK_GROUPS], int span) {
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++) {
    if (i & span) continue;
    const float4 first = v[i];
    v[i] = fma4(v[i + span], 1.0f, first);
    v[i + span] = fma4(v[i + span], -1.0f, first);
  }
}

// One warp transforms one chunk, with the least work. Where a Hadamard block spans chunks, the thread block
// has one warp for each of them, and all call this together.
template <int BLOCK>
MF_DEVICE void transformInWarp(float4 (&v)[CHUNK_GROUPS]) {
  if constexpr (BLOCK > 1) {
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = transformGroup(v[i]);
#pragma unroll
    for (int span = 1; span < MIXED_GROUPS<BLOCK>; span *= 2) mixGroups(v, span);
  }
  if constexpr (BLOCK > K_TILE) {
    __shared__ float4 chunks[BLOCK_CHUNKS<BLOCK>][CHUNK_GROUPS][32];
    const int warp = warpId();
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) chunks[warp][i][laneId()] = v[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++)
      v[i] = acrossChunks<BLOCK>(warp, [&](int other) { return chunks[other][i][laneId()]; });
    __syncthreads();
  }
}
