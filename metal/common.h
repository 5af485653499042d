// What every kernel file starts from. They keep to the subset of tools/metal-emulator/check.ts.

#pragma once

#include <metal_stdlib>

#include "params.h"

using namespace metal;

// Apple's tensor headers have a macro of this name too.
#undef INLINE
#define INLINE inline __attribute__((always_inline))

// An array stays in registers only if every loop that indexes it is unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")
// A loop that would spill if it were unrolled.
#define ROLLED _Pragma("clang loop unroll(disable)")

#define POSITION                                                                                    \
  uint3 group [[threadgroup_position_in_grid]], uint simd_index [[simdgroup_index_in_threadgroup]], \
      uint lane [[thread_index_in_simdgroup]]

// Kernels without a size of their own run eight SIMD-groups to a threadgroup.
enum { SIMDS = 8, THREADS = SIMDS * LANES };

INLINE uint round_up(uint value, uint multiple) { return (value + multiple - 1) / multiple * multiple; }

INLINE float4 load4(device const float* from) { return *(device const float4*)from; }

// sum + a . b. Spelled out, so that it rounds alike in every kernel that it is inlined in.
INLINE float add_dot(float sum, float4 a, float4 b) {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// The sum over a threadgroup of THREADS, in one fixed order. `scratch` is SIMDS long, and is free afterwards.
INLINE float sum_of_threads(float own, threadgroup float* scratch, uint simd_index, uint lane) {
  float sum = simd_sum(own);
  if (lane == 0) scratch[simd_index] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  UNROLL for (uint i = 0; i < SIMDS; i++) total += scratch[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return total;
}

// Two words of BF16.
INLINE float4 from_bf16(uint first, uint second) {
  return as_type<float4>(uint4(first << 16, first & 0xFFFF0000u, second << 16, second & 0xFFFF0000u));
}

INLINE float inverse_rms(float squares, uint count, float epsilon) {
  return rsqrt(squares / float(count) + epsilon);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exp(min(-x, 80.0f))); }

INLINE float4 sigmoid(float4 x) { return float4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)); }

INLINE simdgroup_float8x8 zero_tile() { return make_filled_simdgroup_matrix<float, 8, 8>(0.0f); }

// Row lane / 4, columns 2 * (lane % 4) and the next. `scratch` is 64 floats of this SIMD-group's own.
INLINE float2 tile_pair(thread const simdgroup_float8x8& tile, threadgroup float* scratch, uint lane) {
  simdgroup_store(tile, scratch, TILE);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  float2 pair = float2(scratch[2 * lane], scratch[2 * lane + 1]);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  return pair;
}
