// embed: out = signs * H(table[token]).
//
// Shapes  tokens [rows], out [rows, width]. width is a multiple of HADAMARD_BLOCK.
// Layout  The table is as the checkpoint has it.
// Work    Hadamard block x of row y.
// Bound   Negligible.
// Oracle  embed in src/graph/reference/linear.ts.

#include "functions.h"

static void embed(const void* params, const Task* task) {
  const EmbedParams* p = params;
  const size_t column = (size_t)task->x * HADAMARD_BLOCK;
  const size_t first = (size_t)p->tokens[task->y] * p->width + column;
  Floats block[HADAMARD_VECTORS];
  for (size_t i = 0; i < HADAMARD_VECTORS; i++) {
    const size_t at = first + i * LANES;
    uint16_t scales[LANES];
    for (size_t lane = 0; lane < LANES; lane++) scales[lane] = p->scales[at / GROUP];
    const Words word = (Words){0} + (p->codes[at / 16] >> 2 * (at % 16));
    const Ints codes = (Ints)(word >> (Words)(2 * LANE_INDEX) & 3);
    block[i] = __builtin_convertvector(codes - 1, Floats) * load_halves(scales);
  }
  hadamard(block);
  float* out = p->out + (size_t)task->y * p->width + column;
  for (size_t i = 0; i < HADAMARD_VECTORS; i++) {
    store(out + i * LANES, block[i] * load(p->signs + column + i * LANES));
  }
}
