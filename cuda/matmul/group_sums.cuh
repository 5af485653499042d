// The decode matmul's arithmetic for one group of 128 inputs. Weights are the A operand of an int8 mma, and
// up to eight columns of activations its B. Each sum is an exact integer until it is scaled.
#pragma once

#include "../layout.cuh"
#include "../mma.cuh"

// How columns stand for rows: one row in the first column, a row in each, or a row in each pair.
enum Form { SINGLE, BYTES, PAIRS };

// The codes at the top of each byte, as an mma's A operand. The next field's move up. `four` is not a
// constant to the compiler, which would shift instead, in the unit that the masks keep busy.
MF_DEVICE void takeTops(uint32_t (&a)[4], uint4& w, int four) {
  constexpr uint32_t TOPS = 0xc0c0c0c0;
  a[0] = w.x & TOPS, a[1] = w.z & TOPS, a[2] = w.y & TOPS, a[3] = w.w & TOPS;
  w = {w.x * four, w.y * four, w.z * four, w.w * four};
}

// Adds one field's codes times `x`. Flipped back and masked where it lies, a code counts 4^field times one
// more than its weight.
MF_DEVICE void addInPlace(int (&sums)[4], uint4 w, int field, uint2 x) {
  const auto masked = [&](uint32_t word) {
    uint32_t code;
    asm("lop3.b32 %0, %1, %2, %3, 0x28;"
        : "=r"(code)
        : "r"(word), "r"(LOW_BITS), "r"(0x03030303u << 2 * field));
    return code;
  };
  mmaUnsigned(sums, {masked(w.x), masked(w.z), masked(w.y), masked(w.w)}, x.x, x.y);
}

// Adds a group's sums for a tile and an operand, as an mma leaves them, to the totals. Entries 0 and 1 are
// row g of the tile, and 2 and 3 row g + 8. Only BYTES uses the odd totals.
template <Form FORM>
MF_DEVICE void addScaled(float (&totals)[4], const int* sums, float2 weightScales, float2 inputScales) {
#pragma unroll
  for (int i = 0; i < 4; i += FORM == BYTES ? 1 : 2) {
    const float sum = FORM == PAIRS ? 256 * sums[i] + sums[i + 1] : sums[i];
    const float scale = (i < 2 ? weightScales.x : weightScales.y) * (i % 2 ? inputScales.y : inputScales.x);
    totals[i] = fmaf(sum, scale, totals[i]);
  }
}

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

// A group's integer sums and the scales that they still lack.
template <typename R, int OPERANDS, Form FORM>
struct GroupSums {
  int sums[DECODE_TILES][OPERANDS][4] = {};
  float2 weightScales[DECODE_TILES], inputScales[OPERANDS];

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
    uint4 codes[DECODE_TILES];
#pragma unroll
    for (int field = 3; field >= 0; field--) {
#pragma unroll
      for (int tile = 0; tile < DECODE_TILES; tile++) {
        if (field == 3) codes[tile] = R::codesOf(group.stored[tile]);
        uint32_t a[4];
        takeTops(a, codes[tile], four);
#pragma unroll
        for (int n = 0; n < OPERANDS; n++)
          mmaBytes(sums[tile][n], a, group.x[n].field(field).x, group.x[n].field(field).y);
      }
    }
  }

  // Gives minus those sums. One row has fewer sums to scale up between fields than codes to move.
  MF_DEVICE void sumInPlace(const Group<OPERANDS>& group, int four) {
    const int offset = __float_as_int(group.x[0].scales.y);
#pragma unroll
    for (int field = 0; field < 4; field++) {
#pragma unroll
      for (int tile = 0; tile < DECODE_TILES; tile++) {
        const uint4 w = R::codesOf(group.stored[tile]);
        int (&sum)[4] = sums[tile][0];
        if (field > 0)
          sum[0] = sum[0] * four + (field == 3 ? offset : 0),
          sum[2] = sum[2] * four + (field == 3 ? offset : 0);
        addInPlace(sum, w, field, group.x[0].field(field));
      }
    }
  }

  MF_DEVICE void addTo(float (&totals)[DECODE_TILES][OPERANDS][4]) const {
#pragma unroll
    for (int at = 0; at < DECODE_TILES * OPERANDS; at++) {
      const int tile = at / OPERANDS, n = at % OPERANDS;
      addScaled<FORM>(totals[tile][n], sums[tile][n], weightScales[tile], inputScales[n]);
    }
  }
};
