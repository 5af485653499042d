// repack: ternary rows from the checkpoint's layout to tiles.
//
// Shapes  codes [rows, inputs / 16], scales [rows, inputs / GROUP]. rows is a multiple of ROW_TILE.
// Layout  Sixteen codes a word, lowest first, become WeightBlocks. No value changes.
// Work    Tiles are divided along x.
// Bound   First touches of the matrix's pages.
// Oracle  ReferenceBackend.loadMatrix, through the products.

#include "product.h"

// Exchanges the bits under `mask` with those `distance` above them.
INLINE Words exchange_bits(Words v, uint32_t mask, int distance) {
  const Words differing = (v ^ v >> distance) & mask;
  return v ^ differing ^ differing << distance;
}

// Transposes each word as a 4 x 4 matrix of codes.
INLINE Words transpose_codes(Words v) {
  return exchange_bits(exchange_bits(v, 0x00cc00cc, 6), 0x0000f0f0, 12);
}

static void repack(const void* params, const Task* task) {
  const RepackParams* p = params;
  const size_t blocks = p->inputs / GROUP;
  const Range tiles = share_of(task, p->rows / TILE);
  for (size_t tile = tiles.begin; tile < tiles.end; tile++) {
    for (size_t block = 0; block < blocks; block++) {
      WeightBlock* out = (WeightBlock*)p->out + tile * blocks + block;
      for (size_t half = 0; half < 2; half++) {
        const size_t first = p->paired ? half * p->rows / 2 + tile * LANES : tile * TILE + half * LANES;
        const size_t at = first * blocks + block;
        for (size_t lane = 0; lane < LANES; lane++) out->scales[half][lane] = p->scales[at + lane * blocks];
        for (size_t step = 0; step < STEPS; step++) {
#define LANE_WORD(lane) p->codes[(at + (lane) * blocks) * STEPS + step]
          out->codes[step][half] = transpose_codes((Words){EACH_LANE(LANE_WORD)});
        }
      }
    }
  }
}
