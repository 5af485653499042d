// product_prefill: out = residual + W x, or silu(W_gate x) * (W_up x), for any number of rows.
//
// Shapes  x [rows, inputs] f16, its rows padded to PREFILL_SIDE, and W [outputs, inputs], as in ternary.h.
// Work    A threadgroup has 64 rows by 64 outputs, and each of its four SIMD-groups 4 x 4 f32 tiles. For 64
//         inputs at a time, each thread expands 32 weights to f16, exactly, into 8 KB of threadgroup memory,
//         and fetches the next 32 while they are multiplied. Tiles of x are whole cache lines, and are read
//         in place. A row's sums run over the inputs in order, whatever rows are beside it.
// Bound   Arithmetic: a multiply-add for each weight and row, and 3 operations a weight for each 64 rows.
//         A step of 262,144 multiply-adds reads 8 KB of x and 1 KB of codes.
// Oracle  The reference product.

#include "ternary.h"

enum { SIDE_TILES = PREFILL_SIDE / TILE, STEP_PIECES = 2 * QUARTER / PIECE };

INLINE uint scaled_pair(uint word, uint pair, half scale) {
  return as_type<uint>((biased_codes(word, pair) - half2(half(code_bias(pair) + 1.0f))) * half2(scale));
}

INLINE uint4 scaled_piece(uint word, uint first_pair, half scale) {
  return uint4(scaled_pair(word, first_pair, scale), scaled_pair(word, first_pair + 1, scale),
               scaled_pair(word, first_pair + 2, scale), scaled_pair(word, first_pair + 3, scale));
}

// sums += x W^T over quarters `quarter` and `quarter + 1`. `stage` is [piece][STRIP_ROWS].
INLINE void multiply_step(thread simdgroup_float8x8* sums, device const uchar* x, uint width, uint first_row,
                          uint quarter, threadgroup const uint4* stage) {
  device const half* tiles = (device const half*)x + PIECE * piece_index(first_row, quarter, 0, width, TILE);
  UNROLL for (uint piece = 0; piece < STEP_PIECES; piece++) {
    simdgroup_half8x8 inputs[SIDE_TILES];
    UNROLL for (uint r = 0; r < SIDE_TILES; r++) {
      simdgroup_load(inputs[r], tiles + PIECE * piece_index(TILE * r, piece / 4, piece % 4, width, TILE),
                     PIECE);
    }
    UNROLL for (uint n = 0; n < SIDE_TILES; n++) {
      simdgroup_half8x8 columns;
      threadgroup const half* staged = (threadgroup const half*)(stage + piece * STRIP_ROWS + TILE * n);
      simdgroup_load(columns, staged, PIECE, ulong2(0, 0), true);
      UNROLL for (uint r = 0; r < SIDE_TILES; r++) {
        simdgroup_multiply_accumulate(sums[r * SIDE_TILES + n], inputs[r], columns, sums[r * SIDE_TILES + n]);
      }
    }
  }
}

kernel void product_prefill(PRODUCT_ARGUMENTS, POSITION) {
  threadgroup uint4 stage[STEP_PIECES * STRIP_ROWS];
  uint across = simd_index % 2 * PREFILL_SIDE;
  uint down = simd_index / 2;
  uint first_row = (2 * group.y + down) * PREFILL_SIDE;
  uint first_output = group.x * STRIP_ROWS + across;
  device const uint2* cells = (device const uint2*)(weights + cells_offset(first_output + lane, p.inputs));
  device const half* scales = (device const half*)(weights + scales_offset(first_output + lane, p.inputs));

  simdgroup_float8x8 sums[SIDE_TILES * SIDE_TILES];
  UNROLL for (uint i = 0; i < SIDE_TILES * SIDE_TILES; i++) sums[i] = zero_tile();
  uint quarters = p.inputs / QUARTER;
  uint2 words = cells[slot_index(lane, down)];
  half scale = scales[0];
  for (uint quarter = 0; quarter < quarters; quarter += 2) {
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      uint4 expanded = scaled_piece(piece < 2 ? words.x : words.y, 4 * (piece % 2), scale);
      stage[(4 * down + piece) * STRIP_ROWS + across + lane] = expanded;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint next = min(quarter + 2 + down, quarters - 1);
    words = cells[slot_index(lane, next)];
    scale = scales[next / 4 * 4];
    if (first_row < p.rows) multiply_step(sums, x, p.inputs, first_row, quarter, stage + across);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // A row of tiles at a time goes through threadgroup memory, where a thread can find a gate beside its up.
  threadgroup float* band = (threadgroup float*)stage + simd_index * TILE * PREFILL_SIDE;
  UNROLL for (uint r = 0; r < SIDE_TILES; r++) {
    UNROLL for (uint n = 0; n < SIDE_TILES; n++)
        simdgroup_store(sums[r * SIDE_TILES + n], band + TILE * n, PREFILL_SIDE);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (uint at = 2 * lane; at < TILE * PREFILL_SIDE; at += 2 * LANES) {
      uint row = first_row + TILE * r + at / PREFILL_SIDE;
      store_outputs(out, residual, p, row, first_output + at % PREFILL_SIDE, float2(band[at], band[at + 1]));
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}
