// embed: out = signs * H(table[token]).
//
// Shapes  tokens [rows], out [rows, width]. width is a multiple of GROUP and of the block.
// Layout  The table is as the checkpoint has it.
// Work    Row y.
// Bound   Negligible.
// Oracle  embed in src/graph/reference/linear.ts.

#include "functions.h"

// LANES weights from entry `at` of the table.
INLINE Floats table_weights(const EmbedParams* p, size_t at) {
  uint16_t scales[LANES];
  for (size_t lane = 0; lane < LANES; lane++) scales[lane] = p->scales[at / GROUP];
  const Words word = (Words){0} + (p->codes[at / 16] >> 2 * (at % 16));
  const Ints codes = (Ints)(word >> (Words)(2 * LANE_INDEX) & 3);
  return __builtin_convertvector(codes - 1, Floats) * load_halves(scales);
}

static void embed(const void* params, const Task* task) {
  const EmbedParams* p = params;
  const size_t first = (size_t)p->tokens[task->y] * p->width, run = run_of(p->block);
  float* out = p->out + (size_t)task->y * p->width;
  for (size_t column = 0; column < p->width; column += run) {
    Floats block[MAX_HADAMARD_BLOCK / LANES];
    for (size_t i = 0; i < run; i += LANES) block[i / LANES] = table_weights(p, first + column + i);
    hadamard(block, (int)p->block);
    for (size_t i = 0; i < run; i += LANES) {
      store(out + column + i, with_signs(block[i / LANES], p->signs, column + i));
    }
  }
}
