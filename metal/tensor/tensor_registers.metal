// tensor_registers: the decode matmul on tensor ops, with both operands built in registers.
//
// Shapes  As in tensor_matmul.metal. fragments.h has the lane layout.
// Work    tensor_verify_registers_RxS: a threadgroup has R rows and 32 outputs, and its S SIMD-groups share
//         out the strands. A block's sum is exact in any order, so run r takes quarter r of the block, four
//         inputs at a time: a lane loads whole words of codes and whole pieces of x. The next block's codes
//         are fetched meanwhile. The bits are those of the scalar kernel.
//         tensor_verify_biased_RxS: the codes keep their bias, and each sum starts at the correction. That
//         saves a subtraction for each weight, but the unit must sum exactly up to 2^24, and not just 2^20.
// Bound   17/64 of a byte and 0.8 operations to expand a weight, or 1.8 without its bias. No weight passes
//         through threadgroup memory, and the only barrier is where the strands meet.
// Oracle  The reference matmul, and for the bits matmul_rows_1.

#include "fragments.h"

// Half `part` of a piece.
INLINE half4 four_of(uint4 piece, uint part) {
  return as_type<half4>(uint2(piece[2 * part], piece[2 * part + 1]));
}

// Adds a piece of each row and output, in two ops.
INLINE void multiply_pieces(thread float* sums, thread const uint4* rows, thread const uint4* weights) {
  UNROLL for (uint part = 0; part < 2; part++) {
    half4 left[OWN_ROWS];
    half4 right[OWN_OUTPUTS];
    UNROLL for (uint r = 0; r < OWN_ROWS; r++) left[r] = four_of(rows[r], part);
    UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) right[n] = four_of(weights[n], part);
    multiply_fragments<half, float, half4>(sums, left, right);
  }
}

template <uint WORKERS, bool BIASED>
INLINE void verify_registers(MATMUL_PARAMETERS, threadgroup float4* strands, uint3 group, uint simd_index,
                             uint lane) {
  uint line = line_of(lane);
  uint run = run_of(lane);
  uint row = group.x * OP_ROWS + line;
  uint first_output = group.y * COLUMNS;
  uint blocks = p.inputs / GROUP;
  device const uchar* cells = weights + cells_offset(first_output + line, p.inputs);
  device const half4* scales = (device const half4*)(weights + scales_offset(first_output, p.inputs));
  uint first_piece = row * (p.inputs / PIECE) + 4 * run;
  uint first_scales = scales_index(row, 0, p.rows, p.inputs, 1);
  float unit = BIASED ? sum_unit() : 1.0f;
  threadgroup float4* strand = strands + (simd_index * OP_ROWS + line) * (COLUMNS / 4) + run;
  bool ahead = fetches_ahead(OP_ROWS, WORKERS);

  for (uint turn = 0; turn < STRANDS / WORKERS; turn++) {
    float totals[OWN_SUMS];
    UNROLL for (uint e = 0; e < OWN_SUMS; e++) totals[e] = 0.0f;
    uint first_block = simd_index * (STRANDS / WORKERS) + turn;
    uint4 next[OWN_OUTPUTS];
    if (ahead) fetch_quarter(next, cells, p.inputs, line, 4 * first_block + run);
    for (uint block = first_block; block < blocks; block += STRANDS) {
      if (!ahead) fetch_quarter(next, cells, p.inputs, line, 4 * block + run);
      uint4 words[OWN_OUTPUTS];
      UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) words[n] = next[n];
      if (ahead && block + STRANDS < blocks)
        fetch_quarter(next, cells, p.inputs, line, 4 * (block + STRANDS) + run);

      // The scale and the correction of each of the lane's rows.
      float2 own[OWN_ROWS];
      UNROLL for (uint r = 0; r < OWN_ROWS; r++) own[r] =
          ((device const float2*)x)[first_scales + r * TILE * blocks + block];
      float sums[OWN_SUMS];
      UNROLL for (uint e = 0; e < OWN_SUMS; e++) sums[e] =
          BIASED ? own[sum_row(e) / TILE].y * (-1.0f / unit) : 0.0f;
      UNROLL for (uint piece = 0; piece < 4; piece++) {
        uint4 codes[OWN_OUTPUTS];
        UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) codes[n] =
            BIASED ? biased_piece(words[n], piece) : scaled_piece(words[n], piece, half(1.0f));
        uint4 inputs[OWN_ROWS];
        UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
          uint at = first_piece + r * TILE * (p.inputs / PIECE) + block * (GROUP / PIECE);
          inputs[r] = ((device const uint4*)x + at)[piece];
        }
        multiply_pieces(sums, inputs, codes);
      }
      UNROLL for (uint e = 0; e < OWN_SUMS; e += 4) {
        float input_scale = own[sum_row(e) / TILE].x;
        float4 scale = float4(scales[(sum_output(e) / 4 + run) * blocks + block]);
        UNROLL for (uint i = 0; i < 4; i++) totals[e + i] =
            add_block(totals[e + i], sums[e + i] * unit, input_scale, scale[i]);
      }
    }
    keep_strand(strand, totals, turn);
  }
  join_strands<OP_ROWS, WORKERS>((threadgroup const float*)strands, OP_ROWS * COLUMNS, residual, out, p,
                                 group, simd_index * LANES + lane);
}

kernel void tensor_verify_registers_16x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float4 strands[8 * 16 * COLUMNS / 4];
  verify_registers<8, false>(MATMUL_NAMES, strands, group, simd_index, lane);
}

kernel void tensor_verify_biased_16x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float4 strands[8 * 16 * COLUMNS / 4];
  verify_registers<8, true>(MATMUL_NAMES, strands, group, simd_index, lane);
}

kernel void tensor_verify_biased_16x4(MATMUL_ARGUMENTS, POSITION) {
  threadgroup float4 strands[4 * 16 * COLUMNS / 4];
  verify_registers<4, true>(MATMUL_NAMES, strands, group, simd_index, lane);
}
