// product_decode: out = residual + W x, or silu(W_gate x) * (W_up x), for 1 to 64 rows.
//
// Shapes  x [rows, inputs] and W [outputs, inputs] as in ternary.h, out f32. inputs is a multiple of 1024.
// Work    product_rows_N, N = 1 to 4: a SIMD-group has four outputs. A lane takes one quarter of a block for
//         all four, so eight blocks go by at once, and there is no threadgroup memory and no barrier. For
//         16 weights a lane spends 2 shifts, 11 masks and 16 N multiply-adds, and converts no integer.
//         product_tiles_N, N = 8 or 16: a threadgroup has 32 outputs and N rows, and a SIMD-group has one
//         strand. It unpacks 32 x 32 codes at a time into its own 2 KB and multiplies them as matrices.
//         Block sums are exact, and both kernels add them in the order of ternary.h: their bits agree.
// Bound   17/64 of a byte and 0.8 + N operations for each weight. A core has time for about 3.5 operations
//         while a weight arrives, so bandwidth should limit one and two rows, and arithmetic four and more.
// Oracle  The reference product.

#include "ternary.h"

// Adds a piece of inputs, times the codes of four slots, to the sums of each row.
template <uint ROWS>
INLINE void add_piece(thread float4* sums, uint4 words, uint first_pair, thread const uint4* inputs) {
  UNROLL for (uint i = 0; i < PIECE / 2; i++) {
    half2 a = biased_codes(words.x, first_pair + i);
    half2 b = biased_codes(words.y, first_pair + i);
    half2 c = biased_codes(words.z, first_pair + i);
    half2 d = biased_codes(words.w, first_pair + i);
    UNROLL for (uint row = 0; row < ROWS; row++) {
      uint packed = inputs[row][i];
      float2 two = float2(as_type<half2>(packed));
      sums[row] = fma(float4(half4(a.x, b.x, c.x, d.x)), float4(two.x), sums[row]);
      sums[row] = fma(float4(half4(a.y, b.y, c.y, d.y)), float4(two.y), sums[row]);
    }
  }
}

template <uint ROWS>
INLINE void product_rows(device const uchar* x, device const uchar* weights, device const float* residual,
                         device float* out, constant ProductScalars& p, uint first_output, uint lane) {
  uint output = first_output + lane % 4;
  uint strand = lane / 4;
  device const uint4* cells = (device const uint4*)(weights + cells_offset(output, p.inputs)) + 2 * lane;
  device const half* scales = (device const half*)(weights + scales_offset(output, p.inputs)) + 4 * strand;
  device const uint4* pieces = (device const uint4*)x + lane;
  device const float2* terms = (device const float2*)x + terms_index(0, strand, ROWS, p.inputs, 1);

  float totals[ROWS];
  UNROLL for (uint row = 0; row < ROWS; row++) totals[row] = 0.0f;
  for (uint done = 0; done < p.inputs; done += CHUNK) {
    uint4 low = cells[0];
    uint4 high = cells[1];
    float scale = float(scales[0]);
    float4 sums[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) sums[row] = float4(0.0f);
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      uint4 inputs[ROWS];
      UNROLL for (uint row = 0; row < ROWS; row++) {
        inputs[row] = pieces[row * (p.inputs / PIECE) + piece * LANES];
      }
      uint4 words = uint4(low.x, low.z, high.x, high.z);
      if (piece >= 2) words = uint4(low.y, low.w, high.y, high.w);
      add_piece<ROWS>(sums, words, 4 * (piece % 2), inputs);
    }
    // Slot s of quarter q is output s ^ q, so two exchanges leave the block's sum for output q on lane q.
    UNROLL for (uint row = 0; row < ROWS; row++) {
      float2 near = simd_shuffle_xor(float2(sums[row].y, sums[row].w), ushort(1));
      float far = simd_shuffle_xor(sums[row].z + near.y, ushort(2));
      totals[row] =
          add_block(totals[row], sums[row].x + near.x + far, terms[row * (p.inputs / GROUP)], scale);
    }
    cells += 2 * LANES;
    scales += 4 * STRANDS;
    pieces += CHUNK / PIECE;
    terms += STRANDS;
  }

  UNROLL for (uint row = 0; row < ROWS; row++) {
    float total = totals[row];
    total += simd_shuffle_xor(total, ushort(4));
    total += simd_shuffle_xor(total, ushort(8));
    total += simd_shuffle_xor(total, ushort(16));
    float next = simd_shuffle_xor(total, ushort(1));
    if (lane == 0 || lane == 2) store_outputs(out, residual, p, row, output, float2(total, next));
  }
}

kernel void product_rows_1(PRODUCT_ARGUMENTS, POSITION) {
  product_rows<1>(x, weights, residual, out, p, 4 * (group.x * SCALAR_SIMDS + simd_index), lane);
}

kernel void product_rows_2(PRODUCT_ARGUMENTS, POSITION) {
  product_rows<2>(x, weights, residual, out, p, 4 * (group.x * SCALAR_SIMDS + simd_index), lane);
}

kernel void product_rows_3(PRODUCT_ARGUMENTS, POSITION) {
  product_rows<3>(x, weights, residual, out, p, 4 * (group.x * SCALAR_SIMDS + simd_index), lane);
}

kernel void product_rows_4(PRODUCT_ARGUMENTS, POSITION) {
  product_rows<4>(x, weights, residual, out, p, 4 * (group.x * SCALAR_SIMDS + simd_index), lane);
}

// A strand's threadgroup memory, in pieces. It holds codes, then a block's sums, and at last the totals.
enum { STAGE = 4 * VERIFY_OUTPUTS, OUTPUT_TILES = VERIFY_OUTPUTS / TILE };

INLINE uint4 biased_piece(uint word, uint first_pair) {
  return uint4(
      as_type<uint>(biased_codes(word, first_pair)), as_type<uint>(biased_codes(word, first_pair + 1)),
      as_type<uint>(biased_codes(word, first_pair + 2)), as_type<uint>(biased_codes(word, first_pair + 3)));
}

// Leaves one block's biased sums in `stage`, as f32 [row tile][output][row].
template <uint ROW_TILES>
INLINE void multiply_block(device const uchar* x, device const uint2* cells, uint width, uint first_row,
                           uint block, threadgroup uint4* stage, uint lane) {
  simdgroup_float8x8 sums[ROW_TILES * OUTPUT_TILES];
  UNROLL for (uint i = 0; i < ROW_TILES * OUTPUT_TILES; i++) sums[i] = zero_tile();
  uint2 words[4];
  UNROLL for (uint i = 0; i < 4; i++) words[i] = cells[slot_index(lane, 4 * block + i)];

  UNROLL for (uint i = 0; i < 4; i++) {
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      stage[piece * VERIFY_OUTPUTS + lane] =
          biased_piece(piece < 2 ? words[i].x : words[i].y, 4 * (piece % 2));
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      simdgroup_half8x8 inputs[ROW_TILES];
      UNROLL for (uint r = 0; r < ROW_TILES; r++) {
        uint at = piece_index(first_row + TILE * r, 4 * block + i, piece, width, TILE);
        simdgroup_load(inputs[r], (device const half*)x + PIECE * at, PIECE, ulong2(0, 0), true);
      }
      UNROLL for (uint n = 0; n < OUTPUT_TILES; n++) {
        simdgroup_half8x8 codes;
        simdgroup_load(codes, (threadgroup const half*)(stage + piece * VERIFY_OUTPUTS + TILE * n), PIECE);
        UNROLL for (uint r = 0; r < ROW_TILES; r++) {
          simdgroup_multiply_accumulate(sums[r * OUTPUT_TILES + n], codes, inputs[r],
                                        sums[r * OUTPUT_TILES + n]);
        }
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
  UNROLL for (uint i = 0; i < ROW_TILES * OUTPUT_TILES; i++) {
    simdgroup_store(sums[i], (threadgroup float*)stage + i * TILE * TILE, TILE);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

template <uint ROW_TILES>
INLINE void product_tiles(device const uchar* x, device const uchar* weights, device const float* residual,
                          device float* out, constant ProductScalars& p, threadgroup uint4* stages,
                          uint3 group, uint strand, uint lane) {
  uint first_row = group.y * ROW_TILES * TILE;
  uint first_output = group.x * VERIFY_OUTPUTS;
  device const uint2* cells = (device const uint2*)(weights + cells_offset(first_output + lane, p.inputs));
  device const half* scales = (device const half*)(weights + scales_offset(first_output + lane, p.inputs));
  threadgroup uint4* stage = stages + strand * STAGE;

  float totals[ROW_TILES * TILE];
  UNROLL for (uint row = 0; row < ROW_TILES * TILE; row++) totals[row] = 0.0f;
  for (uint block = strand; block < p.inputs / GROUP; block += STRANDS) {
    float scale = float(scales[4 * block]);
    multiply_block<ROW_TILES>(x, cells, p.inputs, first_row, block, stage, lane);
    UNROLL for (uint r = 0; r < ROW_TILES; r++) {
      uint at = terms_index(first_row + TILE * r, block, p.rows, p.inputs, TILE);
      device const float2* terms = (device const float2*)x + at;
      threadgroup const float4* sums = (threadgroup const float4*)stage + 2 * (r * VERIFY_OUTPUTS + lane);
      UNROLL for (uint row = 0; row < TILE; row++) {
        totals[TILE * r + row] = add_block(totals[TILE * r + row], sums[row / 4][row % 4], terms[row], scale);
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }

  UNROLL for (uint row = 0; row < ROW_TILES * TILE; row++) {
    ((threadgroup float*)stage)[row * VERIFY_OUTPUTS + lane] = totals[row];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint first = 2 * (strand * LANES + lane);
  if (first >= ROW_TILES * TILE * VERIFY_OUTPUTS) return;
  float2 s[STRANDS];
  UNROLL for (uint i = 0; i < STRANDS; i++) {
    s[i] = ((threadgroup const float2*)(stages + i * STAGE))[first / 2];
  }
  float2 sums = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
  store_outputs(out, residual, p, first_row + first / VERIFY_OUTPUTS, first_output + first % VERIFY_OUTPUTS,
                sums);
}

kernel void product_tiles_8(PRODUCT_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[STRANDS * STAGE];
  product_tiles<1>(x, weights, residual, out, p, stages, group, simd_index, lane);
}

kernel void product_tiles_16(PRODUCT_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[STRANDS * STAGE];
  product_tiles<2>(x, weights, residual, out, p, stages, group, simd_index, lane);
}
