// layer_norm, linear_narrow and linear_tiles: the vision tower's norms and f16 matmuls.
//
// Shapes  See src/graph/vision-ops.ts.
// Layout  `narrowed` is x in f16 as [rows / 8][inputs / 8][8][8], both padded with zeros to LINEAR_SIDE. Each
//         row is divided by the power of two in `factors`.
// Work    layer_norm: a threadgroup for a row. linear_narrow: a SIMD-group for a row. linear_tiles: a
//         threadgroup for LINEAR_SIDE outputs at x and as many rows at y, and each of its four SIMD-groups
//         for 4 x 4 f32 tiles. Weights pass through 8 KB of threadgroup memory, fetched one step ahead.
// Bound   linear_tiles: arithmetic. A step of 262,144 multiply-adds reads 16 KB. The others: memory.
// Oracle  The reference layerNorm and linear.

#include "narrow.h"

enum { LINEAR_BAND = LINEAR_SIDE / 2, BAND_TILES = LINEAR_BAND / TILE, LINEAR_PIECES = LINEAR_SIDE / TILE };

kernel void layer_norm(LAYER_NORM_ARGUMENTS, POSITION) {
  threadgroup float scratch[SIMDS];
  x += group.x * p.width;
  out += group.x * p.width;
  uint first = 4 * (simd_index * LANES + lane);
  float sum = 0.0f;
  for (uint at = first; at < p.width; at += 4 * THREADS) sum = add_dot(sum, load4(x + at), float4(1.0f));
  float mean = sum_of_threads(sum, scratch, simd_index, lane) / float(p.width);
  float squares = 0.0f;
  for (uint at = first; at < p.width; at += 4 * THREADS) {
    float4 centred = load4(x + at) - mean;
    squares = add_dot(squares, centred, centred);
  }
  float scale = inverse_rms(sum_of_threads(squares, scratch, simd_index, lane), p.width, p.epsilon);
  for (uint at = first; at < p.width; at += 4 * THREADS) {
    *(device float4*)(out + at) = fma((load4(x + at) - mean) * scale, load4(gain + at), load4(shift + at));
  }
}

kernel void linear_narrow(LINEAR_ARGUMENTS, POSITION) {
  uint row = group.x * TILE + simd_index;
  uint count = row < p.rows ? p.inputs : 0;
  uint padded = round_up(p.inputs, LINEAR_SIDE);
  device half* to = (device half*)narrowed + (group.x * padded + simd_index) * TILE;
  float factor = narrow_row(x + row * count, x, false, 0.0f, count, padded, to, lane);
  if (lane == 0 && row < p.rows) factors[row] = factor;
}

INLINE float activated(float x, uint activation) {
  if (activation == ACTIVATION_GELU_TANH) return x * sigmoid(1.59576912f * x * fma(0.044715f * x, x, 1.0f));
  if (activation == ACTIVATION_NONE) return x;
  // Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
  float t = 1.0f / fma(0.23164189f, abs(x), 1.0f);
  float series =
      fma(fma(fma(fma(1.06140543f, t, -1.45315203f), t, 1.42141374f), t, -0.28449674f), t, 0.25482959f);
  float tail = 0.5f * t * series * exp(max(-0.5f * x * x, -80.0f));
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// Four pieces of a row of weights, from `input` on. Those past its end are zero.
INLINE void fetch_weights(thread uint4* pieces, device const ushort* row, uint input, uint inputs) {
  UNROLL for (uint i = 0; i < 4; i++) {
    pieces[i] = uint4(0u);
    if (input + TILE * i < inputs) pieces[i] = *(device const uint4*)(row + input + TILE * i);
  }
}

// sums += x W^T over LINEAR_SIDE inputs. `stage` is [piece][LINEAR_SIDE], and rows of tiles are `stride`
// apart.
INLINE void add_linear_step(thread simdgroup_float8x8* sums, device const half* tiles, uint stride,
                            threadgroup const uint4* stage) {
  UNROLL for (uint piece = 0; piece < LINEAR_PIECES; piece++) {
    simdgroup_half8x8 rows[BAND_TILES];
    UNROLL for (uint r = 0; r < BAND_TILES; r++)
        simdgroup_load(rows[r], tiles + r * stride + piece * TILE * TILE, TILE);
    UNROLL for (uint n = 0; n < BAND_TILES; n++) {
      simdgroup_half8x8 columns;
      simdgroup_load(columns, (threadgroup const half*)(stage + piece * LINEAR_SIDE + TILE * n), TILE,
                     ulong2(0, 0), true);
      UNROLL for (uint r = 0; r < BAND_TILES; r++) {
        simdgroup_multiply_accumulate(sums[r * BAND_TILES + n], rows[r], columns, sums[r * BAND_TILES + n]);
      }
    }
  }
}

kernel void linear_tiles(LINEAR_ARGUMENTS, POSITION) {
  threadgroup uint4 stage[LINEAR_PIECES * LINEAR_SIDE];
  uint across = simd_index % 2 * LINEAR_BAND;
  uint down = simd_index / 2;
  uint first_row = group.y * LINEAR_SIDE + down * LINEAR_BAND;
  uint output = group.x * LINEAR_SIDE + across + lane;
  uint padded = round_up(p.inputs, LINEAR_SIDE);
  device const ushort* own = weights + min(output, p.outputs - 1) * p.inputs;
  device const half* tiles = (device const half*)narrowed + first_row * padded;

  simdgroup_float8x8 sums[BAND_TILES * BAND_TILES];
  UNROLL for (uint i = 0; i < BAND_TILES * BAND_TILES; i++) sums[i] = zero_tile();
  uint4 pieces[4];
  fetch_weights(pieces, own, down * LINEAR_BAND, p.inputs);
  for (uint input = 0; input < padded; input += LINEAR_SIDE) {
    UNROLL for (uint i = 0; i < 4; i++) stage[(4 * down + i) * LINEAR_SIDE + across + lane] = pieces[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    fetch_weights(pieces, own, input + LINEAR_SIDE + down * LINEAR_BAND, p.inputs);
    if (first_row < p.rows) add_linear_step(sums, tiles + input * TILE, padded * TILE, stage + across);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // A row of tiles at a time goes through threadgroup memory, and each lane finishes one output.
  threadgroup float* band = (threadgroup float*)stage + simd_index * TILE * LINEAR_BAND;
  float offset = biases[min(output, p.outputs - 1)];
  UNROLL for (uint r = 0; r < BAND_TILES; r++) {
    UNROLL for (uint n = 0; n < BAND_TILES; n++)
        simdgroup_store(sums[r * BAND_TILES + n], band + TILE * n, LINEAR_BAND);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = 0; i < TILE; i++) {
      uint row = first_row + TILE * r + i;
      if (row >= p.rows || output >= p.outputs) break;
      float y = activated(fma(band[i * LINEAR_BAND + lane], factors[row], offset), p.activation);
      uint at = row * p.outputs + output;
      out[at] = p.hasResidual != 0 ? residual[at] + y : y;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}
