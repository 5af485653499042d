// rotate: out = H(signs * prologue(x)), rounded for a matmul. The residual was added by the matmul before.
//
// Shapes  x [rows, width] f32, width a multiple of 128 and of the block. ternary.h describes `out`.
// Work    One threadgroup for 1024 columns of a row, with one barrier: about 30 operations a column. Under
//         a norm each threadgroup sums the squares of its whole row, in one fixed order.
// Bound   Launch latency when decoding. In prefill, bandwidth: 4 bytes in (8 with a gate), 2 out, a column.
// Oracle  The reference rotate.

#include "rotation.h"

// What `hadamard` takes under no prologue, or a gated norm of each head.
INLINE float4 plain_tile(ROTATE_PARAMETERS, uint row, uint at, uint lane) {
  x += row * p.width;
  uint2 columns = columns_of(at, p.width, p.block);
  float4 sum = float4(0.0f);
  for (uint i = columns.x; i < columns.y; i += K_TILE) {
    float4 v = load4(x + i);
    if (p.prologue == PROLOGUE_GATED_HEAD_NORM) {
      float head_squares = simd_sum(add_dot(0.0f, v, v));
      float4 z = load4(gate + (row + 1) * p.gateStride - p.width + i);
      v = v * inverse_rms(head_squares, DELTA_HEAD, p.epsilon) * load4(gain + 4 * lane) * (z * sigmoid(z));
    }
    sum = add_tile(sum, with_signs(v, signs, i, p.block), i, at, p.block);
  }
  return sum;
}

INLINE float4 rotate_row(ROTATE_PARAMETERS, uint row, uint at, threadgroup float4* exchange,
                         threadgroup float* squares, uint simd_index, uint lane) {
  bool normed = p.prologue == PROLOGUE_NORM;
  float4 v =
      normed ? gained_tile(x + row * p.width, gain, signs, p.width, p.block, at, squares, simd_index, lane)
             : plain_tile(ROTATE_NAMES, row, at, lane);
  v = hadamard(v, p.block, exchange, simd_index, lane);
  return normed ? v * row_inverse_rms(squares, p.width, p.epsilon) : v;
}

kernel void rotate_decode(ROTATE_ARGUMENTS, POSITION) {
  threadgroup float4 exchange[THREADS];
  threadgroup float squares[SIMDS];
  uint at = group.x * K_TILE + 4 * (simd_index * LANES + lane);
  float4 v = rotate_row(ROTATE_NAMES, group.y, at, exchange, squares, simd_index, lane);
  store_integers(out, v, group.y, at, p.rows, round_up(p.width, K_TILE), p.layout, p.narrow != 0);
}

kernel void rotate_prefill(ROTATE_ARGUMENTS, POSITION) {
  threadgroup float4 exchange[THREADS];
  threadgroup float squares[SIMDS];
  uint at = group.x * K_TILE + 4 * (simd_index * LANES + lane);
  float4 v = rotate_row(ROTATE_NAMES, group.y, at, exchange, squares, simd_index, lane);
  if (p.layout == LAYOUT_BYTES) {
    store_integers(out, v, group.y, at, p.rows, round_up(p.width, K_TILE), LAYOUT_BYTES, true);
  } else {
    store_halves(out, half4(v), group.y, at, round_up(p.width, K_TILE), p.layout);
  }
}
