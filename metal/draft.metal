// draft: the drafters' small ops. A norm, DFlash 2's block convolution, and its selector.
//
// Shapes  As NormOp, BlockConvOp and ChainOp give them. Widths and the rank are multiples of 4.
// Work    rms_norm: a threadgroup for a row. block_conv: a thread for four channels of a row. walk_chain: a
//         threadgroup for a chain, whose SIMD-groups share out each row's candidates.
// Bound   Launch latency. A norm moves 8 bytes and does 3 operations a column, and a convolution at most 24
//         and 4. A chain's rows wait for one another; a candidate is 2 * rank bytes and 2 * rank operations.
// Oracle  The reference norm, blockConv and chain.

#include "common.h"

kernel void rms_norm(NORM_ARGUMENTS, POSITION) {
  threadgroup float scratch[SIMDS];
  x += group.x * p.width;
  out += group.x * p.width;
  uint first = 4 * (simd_index * LANES + lane);
  float squares = 0.0f;
  for (uint at = first; at < p.width; at += 4 * THREADS) {
    float4 v = load4(x + at);
    squares = add_dot(squares, v, v);
  }
  float scale = inverse_rms(sum_of_threads(squares, scratch, simd_index, lane), p.width, p.epsilon);
  for (uint at = first; at < p.width; at += 4 * THREADS) {
    *(device float4*)(out + at) = load4(x + at) * scale * load4(gain + at);
  }
}

kernel void block_conv(BLOCK_CONV_ARGUMENTS, POSITION) {
  uint row = group.y;
  uint channel = 4 * (group.x * THREADS + simd_index * LANES + lane);
  if (channel >= p.width) return;
  float4 sum = float4(0.0f);
  if (p.hasResidual != 0) sum = load4(residual + row * p.width + channel);
  for (uint lag = 0; lag <= min(row % p.blockRows, 1u); lag++) {
    uint tap = 2 * p.side + lag;
    float computed = coefficients[(4 * row + tap) * p.groups + channel / (p.width / p.groups)];
    sum = fma(load4(base + tap * p.width + channel) + computed, load4(x + (row - lag) * p.width + channel),
              sum);
  }
  *(device float4*)(out + row * p.width + channel) = sum;
}

INLINE float4 codebook_entries(device const ushort* codebook, uint token, uint width, uint at) {
  uint2 words = *(device const uint2*)(codebook + token * width + at);
  return from_bf16(words.x, words.y);
}

kernel void walk_chain(CHAIN_ARGUMENTS, POSITION) {
  threadgroup float scores[MAX_TOP_K];
  uint previous = uint(anchors[group.x]);
  for (uint row = group.x * p.depth; row < (group.x + 1) * p.depth; row++) {
    device const uint* pairs = candidates + 2 * row * p.k;
    device uint* result = out + row * (1 + p.k);
    for (uint i = simd_index; i < p.k; i += SIMDS) {
      float sum = 0.0f;
      for (uint at = 4 * lane; at < p.rank; at += 4 * LANES) {
        float4 query =
            codebook_entries(predecessors, previous, p.rank, at) * load4(features + row * p.rank + at);
        sum = add_dot(sum, query, codebook_entries(successors, pairs[2 * i], p.rank, at));
      }
      uint logit = pairs[2 * i + 1];
      float score = as_type<float>(logit) + simd_sum(sum);
      if (lane == 0) {
        scores[i] = score;
        result[1 + i] = as_type<uint>(score);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint best = 0;
    for (uint i = 1; i < p.k; i++) best = scores[i] > scores[best] ? i : best;
    previous = pairs[2 * best];
    if (simd_index == 0 && lane == 0) result[0] = previous;
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
