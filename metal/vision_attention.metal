// patch_prepare and patch_attend_H, for heads of size H: every patch of an image attends to all.
//
// Shapes  See PatchAttentionOp. paddedRows is a multiple of PATCH_KEYS.
// Layout  `prepared` is f16 [q k or v][head][paddedRows / 8][headDim / 8][8][8], after RoPE, with rows
//         of zeros. Tiles of keys are stored transposed, so that every tile is read in place.
// Work    prepare: a threadgroup for a row. attend: a SIMD-group for PATCH_QUERIES queries of head y, alone,
//         with an online softmax over PATCH_KEYS keys at a time. In the softmax two lanes share a query.
// Bound   Arithmetic: twice the head size in multiply-adds, and an exponential for each query and key.
// Oracle  The reference patchAttention.

#include "attend.h"

enum {
  PATCH_BANDS = PATCH_QUERIES / TILE,
  // Vectors of four scores that a lane has in the softmax.
  LANE_FOURS = PATCH_QUERIES * PATCH_KEYS / LANES / 4,
};

// In halves: the tiles of the eight rows that include `row`.
INLINE uint patch_offset(constant PatchAttentionScalars& p, uint unit, uint row) {
  return (unit * p.paddedRows + row / TILE * TILE) * p.headDim;
}

kernel void patch_prepare(PATCH_ATTENTION_ARGUMENTS, POSITION) {
  uint row = group.x;
  uint pairs = p.headDim / 2;
  uint width = 3 * p.heads * p.headDim;
  for (uint at = simd_index * LANES + lane; at < width; at += THREADS) {
    uint unit = at / p.headDim;
    uint d = at % p.headDim;
    float value = 0.0f;
    if (row < p.rows) {
      device const float* x = qkv + row * width + unit * p.headDim;
      device const float* turn = cosSin + row * p.headDim + d % pairs;
      float partner = d < pairs ? -x[d + pairs] : x[d - pairs];
      value = unit < 2 * p.heads ? fma(x[d], turn[0], partner * turn[pairs]) : x[d];
    }
    uint within = unit / p.heads == 1 ? d % TILE * TILE + row % TILE : row % TILE * TILE + d % TILE;
    device half* tiles = (device half*)prepared + patch_offset(p, unit, row);
    tiles[d / TILE * TILE * TILE + within] = half(min(max(value, -65504.0f), 65504.0f));
  }
}

// Leaves [PATCH_QUERIES][PATCH_KEYS] in `to`, as far as the tiles of `count` keys go.
template <uint HEAD_TILES>
INLINE void score_patches(device const half* first_query, device const half* keys, threadgroup float* to,
                          uint count) {
  // Loaded again each time, which leaves their registers to the softmax.
  simdgroup_half8x8 queries[PATCH_BANDS * HEAD_TILES];
  UNROLL for (uint i = 0; i < PATCH_BANDS * HEAD_TILES; i++)
      simdgroup_load(queries[i], first_query + i * TILE * TILE, TILE);
  ROLLED for (uint n = 0; n * TILE < count; n++) {
    simdgroup_float8x8 scores[PATCH_BANDS];
    UNROLL for (uint b = 0; b < PATCH_BANDS; b++) scores[b] = zero_tile();
    UNROLL for (uint d = 0; d < HEAD_TILES; d++) {
      simdgroup_half8x8 k;
      simdgroup_load(k, keys + (n * HEAD_TILES + d) * TILE * TILE, TILE);
      UNROLL for (uint b = 0; b < PATCH_BANDS; b++)
          simdgroup_multiply_accumulate(scores[b], queries[b * HEAD_TILES + d], k, scores[b]);
    }
    UNROLL for (uint b = 0; b < PATCH_BANDS; b++)
        simdgroup_store(scores[b], to + (b * PATCH_KEYS + n) * TILE, PATCH_KEYS);
  }
}

// Turns a lane's scores into shares, of which the first `count` are real. `running` is its query's best
// score, and the lane's part of the total. Returns the factor by which earlier sums fade.
INLINE float share_patches(threadgroup const float4* from, threadgroup half4* to, float scale, int count,
                           thread float2& running) {
  float4 scores[LANE_FOURS];
  float best = running.x;
  UNROLL for (int i = 0; i < LANE_FOURS; i++) {
    scores[i] = from[i] * scale;
    UNROLL for (int j = 0; j < 4; j++) best = 4 * i + j < count ? max(best, scores[i][j]) : best;
  }
  best = max(best, simd_shuffle_xor(best, ushort(1)));
  float fade = best == running.x ? 1.0f : fast::exp2(max(running.x - best, -120.0f));
  float total = running.y * fade;
  UNROLL for (int i = 0; i < LANE_FOURS; i++) {
    float4 exact = float4(0.0f);
    UNROLL for (int j = 0; j < 4; j++) exact[j] =
        4 * i + j < count ? fast::exp2(scores[i][j] - best) * LARGEST_SHARE : 0.0f;
    half4 shares = half4(exact);
    to[i] = shares;
    total = add_dot(total, float4(shares), float4(1.0f));
  }
  running = float2(best, total);
  return fade;
}

// Scales each query's sums by the factor that its two lanes give, through a diagonal matrix.
template <uint HEAD_TILES>
INLINE void scale_patches(thread simdgroup_float8x8* sums, float factor, threadgroup float4* diagonals,
                          uint lane) {
  float4 part = float4(0.0f);
  UNROLL for (uint j = 0; j < 4; j++) part[j] = 4 * (lane % 2) + j == lane / 2 % TILE ? factor : 0.0f;
  diagonals[lane] = part;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint b = 0; b < PATCH_BANDS; b++) {
    simdgroup_float8x8 diagonal;
    simdgroup_load(diagonal, (threadgroup const float*)diagonals + b * TILE * TILE, TILE);
    UNROLL for (uint d = 0; d < HEAD_TILES; d++)
        simdgroup_multiply(sums[b * HEAD_TILES + d], diagonal, sums[b * HEAD_TILES + d]);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

template <uint HEAD_TILES>
INLINE void add_patch_values(thread simdgroup_float8x8* sums, threadgroup const half* from,
                             device const half* values, uint count) {
  ROLLED for (uint n = 0; n * TILE < count; n++) {
    simdgroup_half8x8 shares[PATCH_BANDS];
    UNROLL for (uint b = 0; b < PATCH_BANDS; b++)
        simdgroup_load(shares[b], from + (b * PATCH_KEYS + n) * TILE, PATCH_KEYS);
    UNROLL for (uint d = 0; d < HEAD_TILES; d++) {
      simdgroup_half8x8 v;
      simdgroup_load(v, values + (n * HEAD_TILES + d) * TILE * TILE, TILE);
      UNROLL for (uint b = 0; b < PATCH_BANDS; b++) {
        simdgroup_multiply_accumulate(sums[b * HEAD_TILES + d], shares[b], v, sums[b * HEAD_TILES + d]);
      }
    }
  }
}

template <uint HEAD_TILES>
INLINE void attend_patches(PATCH_ATTENTION_PARAMETERS, threadgroup float4* all_scores,
                           threadgroup half4* all_shares, threadgroup float4* all_diagonals, uint3 group,
                           uint simd_index, uint lane) {
  threadgroup float4* scores = all_scores + simd_index * LANES * LANE_FOURS;
  threadgroup half4* shares = all_shares + simd_index * LANES * LANE_FOURS;
  threadgroup float4* diagonals = all_diagonals + simd_index * LANES;
  uint first = (group.x * PATCH_SIMDS + simd_index) * PATCH_QUERIES;
  if (first >= p.queries) return;
  device const half* halves = (device const half*)prepared;

  device const half* queries = halves + patch_offset(p, group.y, p.firstQuery + first);
  simdgroup_float8x8 sums[PATCH_BANDS * HEAD_TILES];
  UNROLL for (uint i = 0; i < PATCH_BANDS * HEAD_TILES; i++) sums[i] = zero_tile();
  float2 running = float2(float(NO_SCORE), 0.0f);
  for (uint key = 0; key < p.rows; key += PATCH_KEYS) {
    uint keys = min(p.rows - key, uint(PATCH_KEYS));
    score_patches<HEAD_TILES>(queries, halves + patch_offset(p, p.heads + group.y, key),
                              (threadgroup float*)scores, keys);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    int count = int(keys) - int(lane % 2 * 4 * LANE_FOURS);
    float fade = share_patches(scores + lane * LANE_FOURS, shares + lane * LANE_FOURS,
                               score_scale(HEAD_TILES * TILE), count, running);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    if (simd_max(1.0f - fade) > 0.0f) scale_patches<HEAD_TILES>(sums, fade, diagonals, lane);
    add_patch_values<HEAD_TILES>(sums, (threadgroup const half*)shares,
                                 halves + patch_offset(p, 2 * p.heads + group.y, key), keys);
  }

  float total = running.y + simd_shuffle_xor(running.y, ushort(1));
  scale_patches<HEAD_TILES>(sums, 1.0f / total, diagonals, lane);
  UNROLL for (uint i = 0; i < PATCH_BANDS * HEAD_TILES; i++) {
    float2 pair = tile_pair(sums[i], (threadgroup float*)scores, lane);
    uint row = first + i / HEAD_TILES * TILE + lane / 4;
    uint at = (row * p.heads + group.y) * p.headDim + i % HEAD_TILES * TILE + 2 * (lane % 4);
    if (row < p.queries) *(device float2*)(out + at) = pair;
  }
}

kernel void patch_attend_64(PATCH_ATTENTION_ARGUMENTS, POSITION) {
  threadgroup float4 all_scores[PATCH_SIMDS * LANES * LANE_FOURS];
  threadgroup half4 all_shares[PATCH_SIMDS * LANES * LANE_FOURS];
  threadgroup float4 all_diagonals[PATCH_SIMDS * LANES];
  attend_patches<64 / TILE>(PATCH_ATTENTION_NAMES, all_scores, all_shares, all_diagonals, group, simd_index,
                            lane);
}

kernel void patch_attend_72(PATCH_ATTENTION_ARGUMENTS, POSITION) {
  threadgroup float4 all_scores[PATCH_SIMDS * LANES * LANE_FOURS];
  threadgroup half4 all_shares[PATCH_SIMDS * LANES * LANE_FOURS];
  threadgroup float4 all_diagonals[PATCH_SIMDS * LANES];
  attend_patches<72 / TILE>(PATCH_ATTENTION_NAMES, all_scores, all_shares, all_diagonals, group, simd_index,
                            lane);
}
