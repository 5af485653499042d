// The cache at 8 or 4 bits, which attention reads when KV_BITS is that. A head's keys, or its values, of one
// block are codes [KV_BLOCK][PAGED_HEAD], then an f16 scale for each KV_GROUP of them. See KvCache in
// src/graph/ops.ts.

#pragma once

#include "common.h"

// KV_SCALES is in halves. A lane that holds a head has columns `lane + LANES * i`, for i below LANE_COLUMNS.
enum {
  KV_GROUPS = PAGED_HEAD / KV_GROUP,
  KV_SCALES = KV_BLOCK * PAGED_HEAD * KV_BITS / 16,
  HEAD_TILES = PAGED_HEAD / TILE,
  LANE_COLUMNS = PAGED_HEAD / LANES,
};

// The normalised Hadamard transform of a head that a SIMD-group holds.
INLINE void hadamard_of_head(thread float* x, uint lane) {
  UNROLL for (uint i = 0; i < LANE_COLUMNS; i++) {
    x[i] *= PAGED_HEAD == 64 ? 0.125f : PAGED_HEAD == 128 ? 0.088388348f : 0.0625f;
    UNROLL for (uint stage = 0; stage < 5; stage++) {
      x[i] =
          fma(x[i], (lane & (1u << stage)) != 0 ? -1.0f : 1.0f, simd_shuffle_xor(x[i], ushort(1u << stage)));
    }
  }
  UNROLL for (uint stage = 0; stage < 3; stage++) {
    UNROLL for (uint i = 0; i < LANE_COLUMNS; i++) {
      uint other = i | (1u << stage);
      if (other == i || other >= LANE_COLUMNS) continue;
      float sum = x[i] + x[other];
      x[other] = x[i] - x[other];
      x[i] = sum;
    }
  }
}

// With its sign moved to the lowest bit, a float orders by magnitude. A NaN is the largest, where max would
// drop it.
INLINE uint magnitude_rank(float x) { return as_type<uint>(x) << 1 | as_type<uint>(x) >> 31; }

INLINE void store_code(device half* block, uint at, float x, float scale, uint lane) {
  float lowest = KV_BITS == 8 ? -127.0f : -8.0f;
  float highest = KV_BITS == 8 ? 127.0f : 7.0f;
  int code = int(scale == 0.0f ? 0.0f : min(max(rint(x / scale), lowest), highest));
  if (KV_BITS == 8) {
    ((device uchar*)block)[at] = uchar(code & 0xFF);
    return;
  }
  // Of eight lanes, the even ones fill a word's low half and the odd ones its high half. A float adds them
  // exactly.
  float nibbles = float(uint(code & 0xF) << (2 * (lane & 6u)));
  nibbles += simd_shuffle_xor(nibbles, ushort(2));
  nibbles += simd_shuffle_xor(nibbles, ushort(4));
  if (lane % 8 < 2) ((device ushort*)block)[at / 8 * 2 + lane % 2] = ushort(uint(nibbles));
}

// A SIMD-group stores a group of an entry, of which a lane has columns `lane` and `lane + LANES`.
INLINE void store_codes(device half* block, uint entry, uint kv_group, float low, float high, uint lane) {
  uint top = simd_max(max(magnitude_rank(low), magnitude_rank(high)));
  float step_size = as_type<float>(top >> 1) / (KV_BITS == 8 ? 127.0f : 8.0f);
  step_size = step_size > 65504.0f ? 65504.0f : step_size;
  half scale = half(KV_BITS == 4 && top % 2 == 0 ? -step_size : step_size);
  uint at = entry * PAGED_HEAD + kv_group * KV_GROUP + lane;
  store_code(block, at, low, float(scale), lane);
  store_code(block, at + LANES, high, float(scale), lane);
  if (lane == 0) block[KV_SCALES + entry * KV_GROUPS + kv_group] = scale;
}

// A lane's part of one group of eight entries: 16 codes of entry lane / 4. Each two words are a piece.
struct Coded {
  uint4 codes;
  half scale;
};

INLINE Coded fetch_codes(device const half* block, uint first_entry, uint kv_group, uint lane) {
  uint at = (first_entry + lane / 4) * KV_GROUPS + kv_group;
  Coded part = {uint4(0u), block[KV_SCALES + at]};
  if (KV_BITS == 8) {
    part.codes = ((device const uint4*)block)[4 * at + lane % 4];
  } else {
    uint2 words = ((device const uint2*)block)[4 * at + lane % 4];
    part.codes = uint4(words.x, 0u, words.y, 0u);
  }
  return part;
}

// Masked into the mantissa of 1024 with its sign flipped, a code becomes 1152 + code. Nothing is converted.
INLINE uint2 widen_bytes(uint word, half scale) {
  half2 offset = half2(half(1152.0f));
  half2 even = (as_type<half2>((word & 0x00FF00FFu) ^ 0x64806480u) - offset) * half2(scale);
  half2 odd = (as_type<half2>(((word >> 8) & 0x00FF00FFu) ^ 0x64806480u) - offset) * half2(scale);
  return as_type<uint2>(half4(even.x, odd.x, even.y, odd.y));
}

// Likewise a nibble becomes 1032 + code.
INLINE uint widen_nibbles(uint word, half scale) {
  half2 raised = as_type<half2>((word & 0x000F000Fu) ^ 0x64086408u);
  return as_type<uint>((raised - half2(half(1032.0f))) * half2(scale));
}

// A piece is eight codes. At 4 bits the first word has them all.
INLINE uint4 widen_piece(uint first, uint second, half scale) {
  if (KV_BITS == 4) {
    return uint4(widen_nibbles(first, scale), widen_nibbles(first >> 4, scale),
                 widen_nibbles(first >> 8, scale), widen_nibbles(first >> 12, scale));
  }
  uint2 low = widen_bytes(first, scale);
  uint2 high = widen_bytes(second, scale);
  return uint4(low.x, low.y, high.x, high.y);
}

// Piece `at` of a KV head's keys or values of one block: halves, or two words of codes and their
// scale.
INLINE uint4 fetch_piece(device const half* block, uint at) {
  if (KV_BITS == 16) return ((device const uint4*)block)[at];
  uint2 codes = KV_BITS == 8 ? ((device const uint2*)block)[at] : uint2(((device const uint*)block)[at], 0u);
  return uint4(codes.x, codes.y, as_type<uint>(half2(block[KV_SCALES + at / (KV_GROUP / TILE)])), 0u);
}

INLINE uint4 halves_of(uint4 piece) {
  return KV_BITS < 16 ? widen_piece(piece.x, piece.y, as_type<half2>(uint(piece.z)).x) : piece;
}

// Leaves f16 [8][KV_GROUP] in `stage`, which is the SIMD-group's own.
INLINE void stage_codes(threadgroup uint4* stage, Coded part, uint lane) {
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint i = 0; i < 2; i++) {
    stage[2 * lane + i] = widen_piece(part.codes[2 * i], part.codes[2 * i + 1], part.scale);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}
