// matmul_decode: out = residual + W x, or silu(W_gate x) * (W_up x), for 1 to 256 rows.
//
// Shapes  x [rows, inputs] and W [outputs, inputs] as in ternary.h, out f32. inputs is a multiple of 1024.
// Work    matmul_rows_N, N = 1 to 4: a SIMD-group has four outputs. A lane takes one quarter of a block for
//         all four, so eight blocks go by at once, and there is no threadgroup memory and no barrier. For
//         16 weights a lane spends 2 shifts, 11 masks and 16 N multiply-adds, and converts no integer.
//         matmul_wide_N, N = 1 or 2: the same with eight outputs, which share the loads of x.
//         matmul_tiles_RxS: a threadgroup has R rows and 32 outputs, and its S SIMD-groups share out the
//         strands. Each unpacks 32 x 32 codes at a time into its own 2 KB and multiplies them as matrices.
//         Block sums are exact, and every kernel adds them in the order of ternary.h: their bits agree.
// Bound   17/64 of a byte and 0.8 + N operations for each weight. A core has time for about 3.5 operations
//         while a weight arrives, so bandwidth should limit one and two rows, and arithmetic four and more.
//         With TRITS it is 7/32 of a byte and 1.7 + N operations, and the bits are the same.
// Oracle  The reference matmul.

#include "ternary.h"

// Adds a piece of inputs, times the codes of four slots, to the sums of each row.
template <uint ROWS>
INLINE void add_piece(thread float4* sums, thread uint4* slots, uint first_pair, thread const uint4* inputs) {
  UNROLL for (uint i = 0; i < PIECE / 2; i++) {
    // Each pair is converted whole. Taking the halves out first makes LLVM mask them one at a time.
    float2 a = float2(biased_pair(slots[0], first_pair + i));
    float2 b = float2(biased_pair(slots[1], first_pair + i));
    float2 c = float2(biased_pair(slots[2], first_pair + i));
    float2 d = float2(biased_pair(slots[3], first_pair + i));
    UNROLL for (uint row = 0; row < ROWS; row++) {
      uint packed = inputs[row][i];
      float2 two = float2(as_type<half2>(packed));
      sums[row] = fma(float4(a.x, b.x, c.x, d.x), float4(two.x), sums[row]);
      sums[row] = fma(float4(a.y, b.y, c.y, d.y), float4(two.y), sums[row]);
    }
  }
}

// A SIMD-group has RUNS runs of four outputs, all in one strip.
template <uint ROWS, uint RUNS>
INLINE void matmul_rows(MATMUL_PARAMETERS, uint3 group, uint simd_index, uint lane) {
  uint output = 4 * RUNS * (group.y * p.simds + simd_index) + lane % 4;
  uint strand = lane / 4;
  device const uchar* first_cell = weights + cells_offset(output, p.inputs);
  device const uint4* cells = (device const uint4*)first_cell + 2 * lane;
  device const half* scales = (device const half*)(weights + scales_offset(output, p.inputs)) + 4 * strand;
  device const uint4* pieces = (device const uint4*)x + lane;
  device const float2* input_scales = (device const float2*)x + scales_index(0, strand, ROWS, p.inputs, 1);

  float totals[RUNS * ROWS];
  UNROLL for (uint i = 0; i < RUNS * ROWS; i++) totals[i] = 0.0f;
  for (uint done = 0; done < p.inputs; done += CHUNK) {
    uint4 words[2 * RUNS];
    uint4 slots[4 * RUNS];
    float scale[RUNS];
    UNROLL for (uint run = 0; run < RUNS; run++) {
      if (TRITS) {
        fetch_slots(slots + 4 * run, first_cell + run * run_bytes(p.inputs), p.inputs / QUARTER,
                    done / QUARTER + lane);
      } else {
        words[2 * run] = cells[run * (p.inputs / 16)];
        words[2 * run + 1] = cells[run * (p.inputs / 16) + 1];
      }
      scale[run] = float(scales[4 * run * (p.inputs / GROUP)]);
    }
    float4 sums[RUNS * ROWS];
    UNROLL for (uint i = 0; i < RUNS * ROWS; i++) sums[i] = float4(0.0f);
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      uint4 inputs[ROWS];
      UNROLL for (uint row = 0; row < ROWS; row++) {
        inputs[row] = pieces[row * (p.inputs / PIECE) + piece * LANES];
      }
      // A word is taken out only now, so that the compiler keeps the loads whole.
      UNROLL for (uint i = 0; i < 4 * RUNS; i++) {
        if (!TRITS) slots[i] = uint4(words[i / 2][2 * (i % 2) + piece / 2]);
      }
      UNROLL for (uint run = 0; run < RUNS; run++) {
        add_piece<ROWS>(sums + run * ROWS, slots + 4 * run, 4 * piece, inputs);
      }
    }
    // Slot s of quarter q is output s ^ q, so two exchanges leave the block's sum for output q on lane q.
    UNROLL for (uint i = 0; i < RUNS * ROWS; i++) {
      float2 near = simd_shuffle_xor(float2(sums[i].y, sums[i].w), ushort(1));
      float far = simd_shuffle_xor(sums[i].z + near.y, ushort(2));
      float2 own = input_scales[i % ROWS * (p.inputs / GROUP)];
      totals[i] = add_block(totals[i], corrected(sums[i].x + near.x + far, own.y), own.x, scale[i / ROWS]);
    }
    cells += 2 * LANES;
    scales += 4 * STRANDS;
    pieces += CHUNK / PIECE;
    input_scales += STRANDS;
  }

  UNROLL for (uint i = 0; i < RUNS * ROWS; i++) {
    float total = totals[i];
    total += simd_shuffle_xor(total, ushort(4));
    total += simd_shuffle_xor(total, ushort(8));
    total += simd_shuffle_xor(total, ushort(16));
    float next = simd_shuffle_xor(total, ushort(1));
    if (lane == 0 || lane == 2) {
      store_outputs(out, residual, p, i % ROWS, output + i / ROWS * 4, float2(total, next));
    }
  }
}

kernel void matmul_rows_1(MATMUL_ARGUMENTS, POSITION) {
  matmul_rows<1, 1>(MATMUL_NAMES, group, simd_index, lane);
}

kernel void matmul_rows_2(MATMUL_ARGUMENTS, POSITION) {
  matmul_rows<2, 1>(MATMUL_NAMES, group, simd_index, lane);
}

kernel void matmul_rows_3(MATMUL_ARGUMENTS, POSITION) {
  matmul_rows<3, 1>(MATMUL_NAMES, group, simd_index, lane);
}

kernel void matmul_rows_4(MATMUL_ARGUMENTS, POSITION) {
  matmul_rows<4, 1>(MATMUL_NAMES, group, simd_index, lane);
}

kernel void matmul_wide_1(MATMUL_ARGUMENTS, POSITION) {
  matmul_rows<1, 2>(MATMUL_NAMES, group, simd_index, lane);
}

kernel void matmul_wide_2(MATMUL_ARGUMENTS, POSITION) {
  matmul_rows<2, 2>(MATMUL_NAMES, group, simd_index, lane);
}

// A SIMD-group's threadgroup memory, in pieces. It holds codes, then a block's sums, and at last the totals.
enum { STAGE = 4 * VERIFY_OUTPUTS, TALL_STAGE = 6 * VERIFY_OUTPUTS, OUTPUT_TILES = VERIFY_OUTPUTS / TILE };

// Leaves one block's biased sums in `stage`, as f32 [row tile][output][row].
template <uint ROW_TILES>
INLINE void multiply_block(device const uchar* x, device const uchar* cells, uint width, uint first_row,
                           uint block, threadgroup uint4* stage, uint lane) {
  simdgroup_float8x8 sums[ROW_TILES * OUTPUT_TILES];
  UNROLL for (uint i = 0; i < ROW_TILES * OUTPUT_TILES; i++) sums[i] = zero_tile();

  // Unrolled, this would spill. A block's codes are one cache line, so only its first load is slow.
  for (uint quarter = 4 * block; quarter < 4 * block + 4; quarter++) {
    uint4 words = quarter_codes(cells, width, lane, quarter);
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      stage[piece * VERIFY_OUTPUTS + lane] = biased_piece(words, piece);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint piece = 0; piece < 4; piece++) {
      simdgroup_half8x8 inputs[ROW_TILES];
      UNROLL for (uint r = 0; r < ROW_TILES; r++) {
        uint at = piece_index(first_row + TILE * r, quarter, piece, width, TILE);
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

template <uint ROWS, uint WORKERS>
INLINE void matmul_tiles(MATMUL_PARAMETERS, threadgroup uint4* stages, uint stride, uint3 group,
                         uint simd_index, uint lane) {
  uint first_row = group.x * ROWS;
  uint output = group.y * VERIFY_OUTPUTS + lane;
  device const uchar* cells = weights + cells_offset(output, p.inputs);
  device const half* scales = (device const half*)(weights + scales_offset(output, p.inputs));
  threadgroup float* joined = (threadgroup float*)(stages + simd_index * stride) + lane;
  threadgroup uint4* stage = stages + simd_index * stride + HELD_PIECES(ROWS, WORKERS);

  for (uint turn = 0; turn < STRANDS / WORKERS; turn++) {
    float totals[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) totals[row] = 0.0f;
    for (uint block = simd_index * (STRANDS / WORKERS) + turn; block < p.inputs / GROUP; block += STRANDS) {
      float scale = float(scales[4 * block]);
      multiply_block<ROWS / TILE>(x, cells, p.inputs, first_row, block, stage, lane);
      UNROLL for (uint r = 0; r < ROWS / TILE; r++) {
        uint at = scales_index(first_row + TILE * r, block, p.rows, p.inputs, TILE);
        device const float2* input_scales = (device const float2*)x + at;
        threadgroup const float4* sums = (threadgroup const float4*)stage + 2 * (r * VERIFY_OUTPUTS + lane);
        UNROLL for (uint row = 0; row < TILE; row++) {
          float sum = corrected(sums[row / 4][row % 4], input_scales[row].y);
          totals[TILE * r + row] = add_block(totals[TILE * r + row], sum, input_scales[row].x, scale);
        }
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }
    UNROLL for (uint row = 0; row < ROWS; row++) {
      joined[row * VERIFY_OUTPUTS] = turn == 0 ? totals[row] : joined[row * VERIFY_OUTPUTS] + totals[row];
    }
  }
  join_strands<ROWS, WORKERS>((threadgroup const float*)stages, 4 * stride, residual, out, p, group,
                              simd_index * LANES + lane);
}

kernel void matmul_tiles_8x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[8 * STAGE];
  matmul_tiles<8, 8>(MATMUL_NAMES, stages, STAGE, group, simd_index, lane);
}

kernel void matmul_tiles_8x4(MATMUL_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[4 * (HELD_PIECES(8, 4) + STAGE)];
  matmul_tiles<8, 4>(MATMUL_NAMES, stages, HELD_PIECES(8, 4) + STAGE, group, simd_index, lane);
}

kernel void matmul_tiles_16x8(MATMUL_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[8 * STAGE];
  matmul_tiles<16, 8>(MATMUL_NAMES, stages, STAGE, group, simd_index, lane);
}

kernel void matmul_tiles_16x4(MATMUL_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[4 * (HELD_PIECES(16, 4) + STAGE)];
  matmul_tiles<16, 4>(MATMUL_NAMES, stages, HELD_PIECES(16, 4) + STAGE, group, simd_index, lane);
}

kernel void matmul_tiles_24x4(MATMUL_ARGUMENTS, POSITION) {
  threadgroup uint4 stages[4 * (HELD_PIECES(24, 4) + TALL_STAGE)];
  matmul_tiles<24, 4>(MATMUL_NAMES, stages, HELD_PIECES(24, 4) + TALL_STAGE, group, simd_index, lane);
}
