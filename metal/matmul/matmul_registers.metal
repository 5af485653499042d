// matmul_registers: the decode matmul on SIMD-group matrices, with both operands built in registers.
//
// Shapes  As in matmul_decode.metal, with x in LAYOUT_ROW_PAIRS.
// Work    matmul_registers_RxS: a threadgroup has R rows and 32 outputs, and its S SIMD-groups share out the
//         strands. A tile of sums is W x^T, 8 outputs by 8 rows. A block's sum is exact in any order, so run
//         r of lanes.h takes quarter r of the block, and a masked pair of codes is a lane's whole operand.
//         Sums start at the correction, and the next block's codes are fetched meanwhile. The bits are those
//         of the scalar kernel.
// Bound   Arithmetic: for each weight R multiply-adds in SIMD-group matrices, and 0.8 + R / 40 other
//         operations. No weight passes through threadgroup memory, and the strands meet at the only barrier.
// Oracle  The reference matmul, and for the bits matmul_rows_1.

#include "lanes.h"

INLINE simdgroup_half8x8 tile_of(half2 pair) {
  simdgroup_half8x8 tile;
  tile.thread_elements()[0] = pair.x;
  tile.thread_elements()[1] = pair.y;
  return tile;
}

// sums[tile of rows][output] += a block. `first` is the lane's first piece, and tiles of rows are `stride`
// apart.
template <uint TILES>
INLINE void add_quarters(thread simdgroup_float8x8* sums, thread uint4* words, device const uint4* pieces,
                         uint first, uint stride) {
  UNROLL for (uint piece = 0; piece < 4; piece++) {
    uint4 inputs[TILES];
    UNROLL for (uint t = 0; t < TILES; t++) inputs[t] = (pieces + (first + t * stride))[piece * LANES];
    UNROLL for (uint i = 0; i < 4 * OWN_OUTPUTS; i++) {
      uint pair = i / OWN_OUTPUTS;
      simdgroup_half8x8 codes = tile_of(biased_pair(words[i % OWN_OUTPUTS], 4 * piece + pair));
      UNROLL for (uint t = 0; t < TILES; t++) {
        uint packed = inputs[t][pair];
        simdgroup_half8x8 rows = tile_of(as_type<half2>(packed));
        uint at = t * OWN_OUTPUTS + i % OWN_OUTPUTS;
        simdgroup_multiply_accumulate(sums[at], codes, rows, sums[at]);
      }
    }
  }
}

template <uint TILES, uint WORKERS>
INLINE void matmul_registers(MATMUL_PARAMETERS, threadgroup float* strands, uint3 group, uint simd_index,
                             uint lane) {
  uint line = line_of(lane);
  uint run = run_of(lane);
  uint row = group.x * TILES * TILE + 2 * run;
  uint output = group.y * VERIFY_OUTPUTS + line;
  uint blocks = p.inputs / GROUP;
  device const uchar* cells = weights + cells_offset(output, p.inputs);
  device const half* scales = (device const half*)(weights + scales_offset(output, p.inputs));
  uint first_piece = row_pair_index(row, 0, 0, line, p.inputs);
  uint first_scales = scales_index(row, 0, p.rows, p.inputs, TILE) / 2;
  threadgroup float* strand = strands + (simd_index * TILES * TILE + 2 * run) * VERIFY_OUTPUTS + line;
  bool ahead = fetches_ahead(TILES * TILE, WORKERS);

  for (uint turn = 0; turn < STRANDS / WORKERS; turn++) {
    float totals[2 * TILES * OWN_OUTPUTS];
    UNROLL for (uint i = 0; i < 2 * TILES * OWN_OUTPUTS; i++) totals[i] = 0.0f;
    uint first_block = simd_index * (STRANDS / WORKERS) + turn;
    uint4 next[OWN_OUTPUTS];
    if (ahead) fetch_quarter(next, cells, p.inputs, line, 4 * first_block + run);
    for (uint block = first_block; block < blocks; block += STRANDS) {
      if (!ahead) fetch_quarter(next, cells, p.inputs, line, 4 * block + run);
      uint4 words[OWN_OUTPUTS];
      UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) words[n] = next[n];
      if (ahead && block + STRANDS < blocks)
        fetch_quarter(next, cells, p.inputs, line, 4 * (block + STRANDS) + run);

      // The scale and the correction of each of the lane's two rows.
      float4 own[TILES];
      UNROLL for (uint t = 0; t < TILES; t++) own[t] =
          ((device const float4*)x)[first_scales + (t * blocks + block) * (TILE / 2)];
      simdgroup_float8x8 sums[TILES * OWN_OUTPUTS];
      UNROLL for (uint i = 0; i < TILES * OWN_OUTPUTS; i++) {
        sums[i].thread_elements()[0] = own[i / OWN_OUTPUTS].y * (-1.0f / sum_unit());
        sums[i].thread_elements()[1] = own[i / OWN_OUTPUTS].w * (-1.0f / sum_unit());
      }
      add_quarters<TILES>(sums, words, (device const uint4*)x, first_piece + 4 * LANES * block, p.inputs);
      UNROLL for (uint i = 0; i < TILES * OWN_OUTPUTS; i++) {
        float scale = float(scales[i % OWN_OUTPUTS * TILE * blocks + 4 * block]);
        float2 sum = float2(sums[i].thread_elements()[0], sums[i].thread_elements()[1]) * sum_unit();
        totals[2 * i] = add_block(totals[2 * i], sum.x, own[i / OWN_OUTPUTS].x, scale);
        totals[2 * i + 1] = add_block(totals[2 * i + 1], sum.y, own[i / OWN_OUTPUTS].z, scale);
      }
    }
    UNROLL for (uint i = 0; i < 2 * TILES * OWN_OUTPUTS; i++) {
      uint at = (i / 2 / OWN_OUTPUTS * TILE + i % 2) * VERIFY_OUTPUTS + i / 2 % OWN_OUTPUTS * TILE;
      strand[at] = turn == 0 ? totals[i] : strand[at] + totals[i];
    }
  }
  join_strands<TILES * TILE, WORKERS>(strands, TILES * TILE * VERIFY_OUTPUTS, residual, out, p, group,
                                      simd_index * LANES + lane);
}

kernel void matmul_registers_8x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 strands[8 * 8 * VERIFY_OUTPUTS / 2];
  matmul_registers<1, 8>(MATMUL_NAMES, (threadgroup float*)strands, group, simd_index, lane);
}

kernel void matmul_registers_16x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 strands[8 * 16 * VERIFY_OUTPUTS / 2];
  matmul_registers<2, 8>(MATMUL_NAMES, (threadgroup float*)strands, group, simd_index, lane);
}

kernel void matmul_registers_16x4(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 strands[4 * 16 * VERIFY_OUTPUTS / 2];
  matmul_registers<2, 4>(MATMUL_NAMES, (threadgroup float*)strands, group, simd_index, lane);
}

kernel void matmul_registers_24x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float2 strands[8 * 24 * VERIFY_OUTPUTS / 2];
  matmul_registers<3, 8>(MATMUL_NAMES, (threadgroup float*)strands, group, simd_index, lane);
}
