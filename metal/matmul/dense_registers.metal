// dense_registers: the matmuls of dense_matmul.metal on SIMD-group matrices that are built in registers.
//
// Shapes  As in dense_matmul.metal. The grid is [tiles of rows, groups of outputs].
// Work    denseB_registers_R: a SIMD-group has R rows and 32 outputs, and dense.h has how four of them share
//         the work. A tile of sums is W x^T, 8 outputs by 8 rows. Of 64 inputs, run r of lanes.h has 16
//         adjacent weights of each of its outputs, and line l has 8 adjacent inputs of each of its rows. So
//         step j multiplies the inputs 8 l + j. The next weights are fetched meanwhile, where they fit.
// Bound   Arithmetic: for each weight R multiply-adds in SIMD-group matrices, and 1 to 2.5 operations to
//         widen it. No weight passes through threadgroup memory, and the splits meet at the only barrier.
// Oracle  The reference denseMatmul.

#include "dense.h"
#include "lanes.h"

INLINE simdgroup_float8x8 float_tile(float first, float second) {
  simdgroup_float8x8 tile;
  tile.thread_elements()[0] = first;
  tile.thread_elements()[1] = second;
  return tile;
}

// sums[tile of rows][output] += 64 inputs. `x` points to the lane's eight, and `rows` has its rows' starts.
template <uint BITS, uint TILES>
INLINE void add_runs(thread simdgroup_float8x8* sums, thread const Run* runs, device const float* x,
                     thread const uint* rows) {
  UNROLL for (uint part = 0; part < 2; part++) {
    float4 inputs[2 * TILES];
    UNROLL for (uint r = 0; r < 2 * TILES; r++) inputs[r] = load4(x + rows[r] + 4 * part);
    UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) {
      float4 low = widen(runs[n], BITS, part);
      float4 high = widen(runs[n], BITS, part + 2);
      UNROLL for (uint i = 0; i < 4 * TILES; i++) {
        uint j = i / TILES;
        uint t = i % TILES;
        simdgroup_float8x8 weights = float_tile(low[j], high[j]);
        simdgroup_float8x8 columns = float_tile(inputs[2 * t][j], inputs[2 * t + 1][j]);
        simdgroup_multiply_accumulate(sums[t * OWN_OUTPUTS + n], weights, columns, sums[t * OWN_OUTPUTS + n]);
      }
    }
  }
}

template <uint BITS, uint TILES>
INLINE void dense_registers(DENSE_MATMUL_PARAMETERS, threadgroup float* parts, uint3 group, uint simd_index,
                            uint lane) {
  uint line = line_of(lane);
  uint run = run_of(lane);
  Share share = share_of(p, group, TILES * TILE, simd_index);
  uint steps = p.inputs / AFFINE_GROUP;
  bool ahead = TILES < 3 || BITS == 4;

  // Rows, outputs and steps past the end repeat the last.
  uint rows[2 * TILES];
  UNROLL for (uint r = 0; r < 2 * TILES; r++) rows[r] =
      min(share.first_row + r / 2 * TILE + 2 * run + r % 2, p.rows - 1) * p.inputs + TILE * line;
  uint starts[OWN_OUTPUTS];
  Run next[OWN_OUTPUTS];
  UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) {
    starts[n] = first_run(p, share.first_output + TILE * n + line) + run;
    if (ahead)
      next[n] = fetch_run(data, scaleBias, BITS, starts[n] + GROUP_RUNS * min(share.split, steps - 1));
  }

  simdgroup_float8x8 sums[TILES * OWN_OUTPUTS];
  UNROLL for (uint i = 0; i < TILES * OWN_OUTPUTS; i++) sums[i] = zero_tile();
  for (uint at = share.split; at < steps; at += share.splits) {
    uint fetched = GROUP_RUNS * (ahead ? min(at + share.splits, steps - 1) : at);
    Run runs[OWN_OUTPUTS];
    UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) {
      if (ahead) runs[n] = next[n];
      next[n] = fetch_run(data, scaleBias, BITS, starts[n] + fetched);
      if (!ahead) runs[n] = next[n];
    }
    add_runs<BITS, TILES>(sums, runs, x + at * AFFINE_GROUP, rows);
  }

  threadgroup float* own = parts + simd_index * TILES * TILE * DENSE_SIDE;
  UNROLL for (uint i = 0; i < TILES * OWN_OUTPUTS; i++) {
    uint at = (i / OWN_OUTPUTS * TILE + 2 * run) * DENSE_SIDE + i % OWN_OUTPUTS * TILE + line;
    own[at] = sums[i].thread_elements()[0];
    own[at + DENSE_SIDE] = sums[i].thread_elements()[1];
  }
  join_splits<TILES * TILE>(own, residual, out, p, share, lane);
}

kernel void dense4_registers_8(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 8 * DENSE_SIDE / 2];
  dense_registers<4, 1>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense4_registers_16(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 16 * DENSE_SIDE / 2];
  dense_registers<4, 2>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense4_registers_24(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 24 * DENSE_SIDE / 2];
  dense_registers<4, 3>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense8_registers_8(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 8 * DENSE_SIDE / 2];
  dense_registers<8, 1>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense8_registers_16(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 16 * DENSE_SIDE / 2];
  dense_registers<8, 2>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense8_registers_24(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 24 * DENSE_SIDE / 2];
  dense_registers<8, 3>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense16_registers_8(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 8 * DENSE_SIDE / 2];
  dense_registers<16, 1>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense16_registers_16(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 16 * DENSE_SIDE / 2];
  dense_registers<16, 2>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}

kernel void dense16_registers_24(DENSE_MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 parts[DENSE_SIMDS * 24 * DENSE_SIDE / 2];
  dense_registers<16, 3>(DENSE_MATMUL_NAMES, (threadgroup float*)parts, group, simd_index, lane);
}
