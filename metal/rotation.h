// The Hadamard transform of 1024 values across a threadgroup, four to a thread, and its rounding for the
// decode matmuls. A SIMD-group holds one block of 128.

#pragma once

#include "ternary.h"

// Two stages in registers, five between lanes, and three through `exchange`, which is THREADS long.
INLINE float4 hadamard(float4 v, threadgroup float4* exchange, uint simd_index, uint lane) {
  v = float4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
  v = float4(v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w);
  UNROLL for (uint stage = 0; stage < 5; stage++) {
    float4 other = simd_shuffle_xor(v, ushort(1u << stage));
    v = fma(v, float4((lane & (1u << stage)) != 0 ? -1.0f : 1.0f), other);
  }
  exchange[simd_index * LANES + lane] = v;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float4 sum = float4(0.0f);
  UNROLL for (uint other = 0; other < SIMDS; other++) {
    float direction = (popcount(other & simd_index) & 1u) != 0 ? -1.0f : 1.0f;
    sum = fma(exchange[other * LANES + lane], float4(direction), sum);
  }
  return sum * 0.03125f;
}

// Inputs `at` to `at + 3` of H(signs * norm(row)). The transform is linear, so the norm's divisor is applied
// after it and the two share one barrier. `squares` is SIMDS long.
INLINE float4 rotate_normed(device const float* row, device const float* gain, device const float* signs,
                            uint width, float epsilon, uint at, threadgroup float4* exchange,
                            threadgroup float* squares, uint simd_index, uint lane) {
  float sum = 0.0f;
  for (uint i = at % HADAMARD_BLOCK; i < width; i += HADAMARD_BLOCK) {
    float4 v = load4(row + i);
    sum = add_dot(sum, v, v);
  }
  sum = simd_sum(sum);
  if (lane == 0) squares[simd_index] = sum;
  float4 rotated =
      hadamard(load4(row + at) * load4(gain + at) * load4(signs + at), exchange, simd_index, lane);
  float total = 0.0f;
  UNROLL for (uint i = 0; i < SIMDS; i++) total += squares[i];
  return rotated * inverse_rms(total, width, epsilon);
}

INLINE void store_halves(device uchar* out, half4 v, uint row, uint at, uint width, uint layout) {
  uint piece = piece_index(row, at / QUARTER, at % QUARTER / PIECE, width, interleaved_rows(layout));
  if (layout == LAYOUT_PLAIN) piece = (row * width + at) / PIECE;
  ((device half4*)out)[2 * piece + at / 4 % 2] = v;
}

// F16 holds every integer up to 2048 and the even ones up to 4096, so a block keeps 12 to 13 bits.
INLINE void store_integers(device uchar* out, float4 v, uint row, uint at, uint rows, uint width,
                           uint layout) {
  float4 sizes = abs(v);
  float largest = simd_max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
  float scale = max(largest, 1e-30f) / float(ACTIVATION_LIMIT);
  half4 integers = half4(rint(v * (1.0f / scale)));

  float first = code_bias(at % 16 / 2) + 1.0f;
  float second = code_bias(at % 16 / 2 + 1) + 1.0f;
  float correction = simd_sum(add_dot(0.0f, float4(integers), float4(first, first, second, second)));

  uint together = interleaved_rows(layout);
  store_halves(out, integers, row, at, width, layout);
  if (at % GROUP == 0) {
    ((device float2*)out)[terms_index(row, at / GROUP, rows, width, together)] = float2(scale, correction);
  }
}
