// The layouts of weights and activations, and the arithmetic that all matmuls share.
//
// No matmul sums across lanes. Within a block of GROUP inputs the sum is an exact
// integer, and `add_scaled` alone combines blocks, in order. That is why every matmul kernel gives the same
// bits for a row.

#ifndef MLXFAST_CPU_MATMUL_H
#define MLXFAST_CPU_MATMUL_H

#include "../functions.h"

// A tile is two vectors of outputs: consecutive ones, or gate rows and their up rows.
enum { TILE = 2 * LANES, STEP_INPUTS = 16, STEPS = GROUP / STEP_INPUTS };
_Static_assert(ROW_TILE % TILE == 0, "Matrices are padded to whole tiles.");

INLINE size_t tile_count(const MatmulParams* p) { return (p->outputs + TILE - 1) / TILE; }

// A matrix is [tile][block] of these. Bits 2q and 2q + 1 of a lane's byte j hold the code of input
// 16 * step + 4 * q + j, so a mask leaves the four codes that meet quad q of the activations.
typedef struct {
  uint16_t scales[2][LANES];
  Words codes[STEPS][2];
} WeightBlock;

#define LOW_CODES 0x03030303u

// An activation is scale * n. In `fast`, n is one int8. In `exact` it is 256 * high + low, in two planes.
enum { FAST_PLANES = 1, EXACT_PLANES = 2, HIGH_PLANE = 256 };

typedef struct {
  float scale;
  // Minus the sum of every n in the block. A code is its weight plus one, so a matmul adds this.
  int32_t offset;
} BlockScale;

// A rotated tensor is int8 [block][row][plane][GROUP], then BlockScale [block][row].
INLINE BlockScale* block_scales(const void* x, size_t rows, size_t width, int planes) {
  return (BlockScale*)((const int8_t*)x + rows * width * planes);
}

// Runs `statement` on `rows` rows, `group` at a time from `row` on: in groups of `most` planes, whose sums
// fill the registers, then in smaller ones. It is a macro because clang keeps sums in registers only if
// `group` is a literal. The break says that a small group comes once, or compilers hoist its unpacking out to
// the stack.
#define IN_ROW_GROUPS(rows, planes, most, statement)              \
  do {                                                            \
    size_t row = 0;                                               \
    IN_GROUPS_OF(8, rows, planes, most, statement)                \
    if (most == 6) IN_GROUPS_OF(6, rows, planes, most, statement) \
    IN_GROUPS_OF(4, rows, planes, most, statement)                \
    IN_GROUPS_OF(3, rows, planes, most, statement)                \
    IN_GROUPS_OF(2, rows, planes, most, statement)                \
    IN_GROUPS_OF(1, rows, planes, most, statement)                \
  } while (0)
#define IN_GROUPS_OF(size, rows, planes, most, statement) \
  while (size * planes <= most && row + size <= rows) {   \
    const int group = size;                               \
    statement;                                            \
    row += size;                                          \
    if (size < 4 && (size + 1) * planes <= most) break;   \
  }

// Adds one quad of a step to the tile's sums, for `count` consecutive planes.
INLINE void add_quad(Partial sums[2][PANEL_PLANES], const Words codes[2], const int8_t* x, int quad,
                     int count) {
  UNROLL for (int i = 0; i < count; i++) {
    const Inputs inputs = load_inputs(x + i * GROUP);
    UNROLL for (int half = 0; half < 2; half++) sums[half][i] = dot(sums[half][i], codes[half], inputs, quad);
  }
}

INLINE Floats add_scaled(Floats total, Ints sum, Floats scale) {
  return mul_add(__builtin_convertvector(sum, Floats), scale, total);
}

// `total` plus one block's share, from the sums of the row's planes.
INLINE Floats add_block(Floats total, const Partial* sums, int planes, Floats weight_scales, BlockScale x) {
  Ints sum = widen(sums[0], 1) + x.offset;
  if (planes == EXACT_PLANES) sum += widen(sums[1], HIGH_PLANE);
  return add_scaled(total, sum, weight_scales * x.scale);
}

INLINE void store_columns(const MatmulParams* p, size_t row, size_t column, size_t width, Floats y) {
  const size_t at = row * width + column;
  if (column + LANES <= width) {
    store(p->out + at, p->hasResidual ? y + load(p->residual + at) : y);
    return;
  }
  float lanes[LANES];
  store(lanes, y);
  for (size_t i = 0; column + i < width; i++) {
    p->out[at + i] = p->hasResidual ? lanes[i] + p->residual[at + i] : lanes[i];
  }
}

static void store_tile(const MatmulParams* p, size_t row, size_t tile, Floats first, Floats second) {
  if (p->gateUp) {
    store_columns(p, row, tile * LANES, p->outputs / 2, silu(first) * second);
  } else {
    store_columns(p, row, tile * TILE, p->outputs, first);
    store_columns(p, row, tile * TILE + LANES, p->outputs, second);
  }
}

#endif
