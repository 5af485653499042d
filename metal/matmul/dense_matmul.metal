// dense_matmul: out = residual + W x, or silu(W_gate x) * (W_up x), with W in BF16 or affine 8 or 4 bits.
//
// Shapes  x [rows, inputs] and out f32, W as DenseMatrix gives it. inputs is a multiple of 128. Weights are
//         widened to f32, and x is never narrowed. The grid is [groups of rows, groups of outputs], so
//         threadgroups that read the same weights run together.
// Work    denseB_rows_N, under 8 rows: a SIMD-group has four outputs and N rows, and a lane has 16 adjacent
//         weights of each. There is no threadgroup memory and no barrier.
//         denseB_tiles: a SIMD-group widens 32 x 32 weights into its own 4 KB, fetches the next, and
//         multiplies them as matrices with up to 32 rows of x, read in place. dense.h has how four of them
//         share the work. It is the plain sibling of dense_registers.metal.
//         A draft decides no token, so these may round differently at different widths.
// Bound   A weight is 2, 9/8 or 5/8 bytes, 2.5 to 4 operations to widen, and a multiply-add for each row.
//         Bandwidth should limit one row in every format and eight in BF16, and arithmetic wider matmuls.
// Oracle  The reference denseMatmul.

#include "dense.h"

enum {
  DENSE_TILES = DENSE_SIDE / TILE,
  // A SIMD-group's threadgroup memory, in float4. It holds weights, and at last the sums.
  DENSE_STAGE = DENSE_SIDE * DENSE_SIDE / 4,
};

template <uint BITS, uint ROWS>
INLINE void dense_rows(DENSE_MATMUL_PARAMETERS, uint3 group, uint simd_index, uint lane) {
  uint first_row = group.x * ROWS;
  uint first_output = 4 * (group.y * DENSE_SIMDS + simd_index);
  uint starts[4];
  UNROLL for (uint n = 0; n < 4; n++) starts[n] = first_run(p, first_output + n);
  float sums[4 * ROWS];
  UNROLL for (uint i = 0; i < 4 * ROWS; i++) sums[i] = 0.0f;

  for (uint index = lane; index < p.inputs / RUN_WEIGHTS; index += LANES) {
    Run runs[4];
    UNROLL for (uint n = 0; n < 4; n++) runs[n] = fetch_run(data, scaleBias, BITS, starts[n] + index);
    UNROLL for (uint part = 0; part < RUN_WEIGHTS / 4; part++) {
      float4 inputs[ROWS];
      UNROLL for (uint r = 0; r < ROWS; r++) {
        inputs[r] = load4(x + min(first_row + r, p.rows - 1) * p.inputs + RUN_WEIGHTS * index + 4 * part);
      }
      UNROLL for (uint n = 0; n < 4; n++) {
        float4 w = widen(runs[n], BITS, part);
        UNROLL for (uint r = 0; r < ROWS; r++) sums[4 * r + n] = add_dot(sums[4 * r + n], w, inputs[r]);
      }
    }
  }

  UNROLL for (uint r = 0; r < ROWS; r++) {
    float4 total = simd_sum(float4(sums[4 * r], sums[4 * r + 1], sums[4 * r + 2], sums[4 * r + 3]));
    float2 pair = lane == 0 ? float2(total.x, total.y) : float2(total.z, total.w);
    if (lane < 2) store_outputs(out, residual, p, first_row + r, first_output + 2 * lane, pair);
  }
}

kernel void dense4_rows_1(DENSE_MATMUL_ARGUMENTS, POSITION) {
  dense_rows<4, 1>(DENSE_MATMUL_NAMES, group, simd_index, lane);
}

kernel void dense4_rows_4(DENSE_MATMUL_ARGUMENTS, POSITION) {
  dense_rows<4, 4>(DENSE_MATMUL_NAMES, group, simd_index, lane);
}

kernel void dense8_rows_1(DENSE_MATMUL_ARGUMENTS, POSITION) {
  dense_rows<8, 1>(DENSE_MATMUL_NAMES, group, simd_index, lane);
}

kernel void dense8_rows_4(DENSE_MATMUL_ARGUMENTS, POSITION) {
  dense_rows<8, 4>(DENSE_MATMUL_NAMES, group, simd_index, lane);
}

kernel void dense16_rows_1(DENSE_MATMUL_ARGUMENTS, POSITION) {
  dense_rows<16, 1>(DENSE_MATMUL_NAMES, group, simd_index, lane);
}

kernel void dense16_rows_4(DENSE_MATMUL_ARGUMENTS, POSITION) {
  dense_rows<16, 4>(DENSE_MATMUL_NAMES, group, simd_index, lane);
}

// x is not padded, so a last tile that would pass its end is moved back over the tile before.
INLINE uint tile_start(constant DenseMatmulScalars& p, uint row) { return min(row, p.rows - TILE); }

// sums += x W^T over DENSE_SIDE inputs, at which `x` points. `stage` is [tile of inputs][output][input].
INLINE void multiply_stage(thread simdgroup_float8x8* sums, device const float* x,
                           constant DenseMatmulScalars& p, uint first_row, threadgroup const float* stage) {
  UNROLL for (uint k = 0; k < DENSE_TILES; k++) {
    simdgroup_float8x8 columns[DENSE_TILES];
    UNROLL for (uint n = 0; n < DENSE_TILES; n++) {
      simdgroup_load(columns[n], stage + (k * DENSE_TILES + n) * TILE * TILE, TILE, ulong2(0, 0), true);
    }
    UNROLL for (uint r = 0; r < DENSE_TILES; r++) {
      if (first_row + TILE * r < p.rows) {
        simdgroup_float8x8 inputs;
        simdgroup_load(inputs, x + tile_start(p, first_row + TILE * r) * p.inputs + TILE * k,
                       ulong(p.inputs));
        UNROLL for (uint n = 0; n < DENSE_TILES; n++) {
          simdgroup_multiply_accumulate(sums[r * DENSE_TILES + n], inputs, columns[n],
                                        sums[r * DENSE_TILES + n]);
        }
      }
    }
  }
}

template <uint BITS>
INLINE void dense_tiles(DENSE_MATMUL_PARAMETERS, threadgroup float4* stages, uint3 group, uint simd_index,
                        uint lane) {
  Share share = share_of(p, group, DENSE_SIDE, simd_index);
  uint start = first_run(p, share.first_output + lane);
  threadgroup float4* stage = stages + simd_index * DENSE_STAGE;

  simdgroup_float8x8 sums[DENSE_TILES * DENSE_TILES];
  UNROLL for (uint i = 0; i < DENSE_TILES * DENSE_TILES; i++) sums[i] = zero_tile();
  Run runs[2];
  UNROLL for (uint i = 0; i < 2; i++) runs[i] = fetch_run(data, scaleBias, BITS, start + 2 * share.split + i);
  for (uint input = share.split * DENSE_SIDE; input < p.inputs; input += share.splits * DENSE_SIDE) {
    UNROLL for (uint part = 0; part < DENSE_SIDE / 4; part++) {
      stage[2 * (part / 2 * DENSE_SIDE + lane) + part % 2] = widen(runs[part / 4], BITS, part % 4);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    uint next = min(input + share.splits * DENSE_SIDE, p.inputs - DENSE_SIDE) / RUN_WEIGHTS;
    UNROLL for (uint i = 0; i < 2; i++) runs[i] = fetch_run(data, scaleBias, BITS, start + next + i);
    multiply_stage(sums, x + input, p, share.first_row, (threadgroup const float*)stage);
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }

  // A tile that was moved back overlaps the one before, with the same sums. The first may begin earlier too.
  uint origin = tile_start(p, share.first_row);
  UNROLL for (uint r = 0; r < DENSE_TILES; r++) {
    if (share.first_row + TILE * r >= p.rows) continue;
    uint at = (tile_start(p, share.first_row + TILE * r) - origin) * DENSE_SIDE;
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint n = 0; n < DENSE_TILES; n++)
        simdgroup_store(sums[r * DENSE_TILES + n], (threadgroup float*)stage + at + TILE * n, DENSE_SIDE);
  }
  threadgroup const float* sums_from =
      (threadgroup const float*)stage + (share.first_row - origin) * DENSE_SIDE;
  join_splits<DENSE_SIDE>(sums_from, residual, out, p, share, lane);
}

kernel void dense4_tiles(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float4 stages[DENSE_SIMDS * DENSE_STAGE];
  dense_tiles<4>(DENSE_MATMUL_NAMES, stages, group, simd_index, lane);
}

kernel void dense8_tiles(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float4 stages[DENSE_SIMDS * DENSE_STAGE];
  dense_tiles<8>(DENSE_MATMUL_NAMES, stages, group, simd_index, lane);
}

kernel void dense16_tiles(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float4 stages[DENSE_SIMDS * DENSE_STAGE];
  dense_tiles<16>(DENSE_MATMUL_NAMES, stages, group, simd_index, lane);
}
