// The decode matmul's arithmetic for one group of 128 inputs. Weights are the A operand of an int8 mma, and
// up to eight columns of activations its B. Each sum is an exact integer until it is scaled.
#pragma once

#include "layout.cuh"
#include "mma.cuh"

// How columns stand for rows: one row in the first column, a row in each, or a row in each pair.
enum Form { SINGLE, BYTES, PAIRS };

// A lane's part of eight columns of one group. Quads s and s + 4 lie side by side, as one mma takes them.
struct Operand {
  uint4 quads[2];
  float2 scales;

  MF_DEVICE uint2 field(int i) const {
    const uint4& half = quads[i / 2];
    return i % 2 ? uint2{half.z, half.w} : uint2{half.x, half.y};
  }
};

// All that a worker reads from one stage.
template <int OPERANDS>
struct Group {
  uint4 stored[DECODE_TILES];
  half2 scales[DECODE_TILES];
  Operand x[OPERANDS];
};

// A group's integer sums and the scales that they still lack. [..][0..1] are row g of a tile, and [2..3] row
// g + 8. Only BYTES uses the odd ones.
template <typename R, int OPERANDS, Form FORM>
struct GroupSums {
  int sums[DECODE_TILES][OPERANDS][4] = {};
  float2 weightScales[DECODE_TILES], inputScales[OPERANDS];

  // `four` is not a constant to the compiler, which would shift instead, in the unit that the masks keep
  // busy.
  MF_DEVICE GroupSums(const Group<OPERANDS>& group, int four) {
    if constexpr (FORM == SINGLE) {
      sumInPlace(group, four);
    } else {
      sumFromTops(group, four);
    }
#pragma unroll
    for (int tile = 0; tile < DECODE_TILES; tile++) weightScales[tile] = __half22float2(group.scales[tile]);
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) inputScales[n] = group.x[n].scales;
    if (FORM == SINGLE) inputScales[0].x = -inputScales[0].x;
  }

  MF_DEVICE void sumFromTops(const Group<OPERANDS>& group, int four) {
    constexpr uint32_t TOPS = 0xc0c0c0c0;
    uint4 codes[DECODE_TILES];
#pragma unroll
    for (int field = 3; field >= 0; field--) {
#pragma unroll
      for (int tile = 0; tile < DECODE_TILES; tile++) {
        uint4& w = codes[tile];
        w = field == 3 ? R::codesOf(group.stored[tile])
                       : uint4{w.x * four, w.y * four, w.z * four, w.w * four};
        const uint32_t a[4] = {w.x & TOPS, w.z & TOPS, w.y & TOPS, w.w & TOPS};
#pragma unroll
        for (int n = 0; n < OPERANDS; n++)
          mmaBytes(sums[tile][n], a, group.x[n].field(field).x, group.x[n].field(field).y);
      }
    }
  }

  // Gives minus those sums. A code that is flipped back and masked where it lies counts 4^field times one
  // more than its weight, and one row has fewer sums to scale up between fields than codes to move.
  MF_DEVICE void sumInPlace(const Group<OPERANDS>& group, int four) {
    const int offset = __float_as_int(group.x[0].scales.y);
#pragma unroll
    for (int field = 0; field < 4; field++) {
      const auto masked = [&](uint32_t word) {
        uint32_t code;
        asm("lop3.b32 %0, %1, %2, %3, 0x28;"
            : "=r"(code)
            : "r"(word), "r"(LOW_BITS), "r"(0x03030303u << 2 * field));
        return code;
      };
#pragma unroll
      for (int tile = 0; tile < DECODE_TILES; tile++) {
        const uint4 w = R::codesOf(group.stored[tile]);
        int (&sum)[4] = sums[tile][0];
        if (field > 0)
          sum[0] = sum[0] * four + (field == 3 ? offset : 0),
          sum[2] = sum[2] * four + (field == 3 ? offset : 0);
        mmaUnsigned(sum, {masked(w.x), masked(w.z), masked(w.y), masked(w.w)}, group.x[0].field(field).x,
                    group.x[0].field(field).y);
      }
    }
  }

  MF_DEVICE void addTo(float (&totals)[DECODE_TILES][OPERANDS][4]) const {
#pragma unroll
    for (int at = 0; at < 4 * DECODE_TILES * OPERANDS; at += FORM == BYTES ? 1 : 2) {
      const int tile = at / (4 * OPERANDS), n = at / 4 % OPERANDS, i = at % 4;
      const int* column = sums[tile][n] + i;
      const float sum = FORM == PAIRS ? 256 * column[0] + column[1] : column[0];
      const float scale = (i < 2 ? weightScales[tile].x : weightScales[tile].y) *
                          (i % 2 ? inputScales[n].y : inputScales[n].x);
      totals[tile][n][i] = fmaf(sum, scale, totals[tile][n][i]);
    }
  }
};
