// product_decode_fast, product_decode_exact: out = residual + W x, or its gated form, for one row.
//
// Shapes  x [1, inputs], W [outputs, inputs], out [1, outputs], or half as wide when paired.
// Layout  See product.h.
// Work    Tiles are divided along x. Codes go from memory to the multiplier with one shift for every four
//         masks: the odd quads stay where they are, four times too large, and have sums of their own.
// Bound   Memory bandwidth: 17 / 64 bytes a weight, each read once.
// Oracle  product in src/graph/reference/linear.ts.

#include "product.h"

enum { STREAM_AHEAD = 2048 };

// Adds the whole of one block to the tile's totals.
INLINE void stream_block(const WeightBlock* w, const int8_t* x, BlockScale scale, int planes,
                         Floats totals[2]) {
  Partial sums[2][EXACT_PLANES] = {0};
  UNROLL for (int first = 0; first < STEPS; first += STEPS / 2) {
    Partial fourfold[2][EXACT_PLANES] = {0};
    UNROLL for (int step = first; step < first + STEPS / 2; step++) {
      prefetch(w->codes[step], STREAM_AHEAD, sizeof w->codes[step]);
      UNROLL for (int quad = 0; quad < 4; quad++) {
        UNROLL for (int half = 0; half < 2; half++) {
          const Words codes = w->codes[step][half] >> (quad & 2) * 2 & LOW_CODES << (quad & 1) * 2;
          Partial* into = quad & 1 ? fourfold[half] : sums[half];
          UNROLL for (int plane = 0; plane < planes; plane++) {
            into[plane] = dot(into[plane], codes, load_inputs(x + plane * GROUP + step * STEP_INPUTS), quad);
          }
        }
      }
    }
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int plane = 0; plane < planes; plane++) {
        sums[half][plane] = add_quarter(sums[half][plane], fourfold[half][plane]);
      }
    }
  }
  prefetch(w->scales, STREAM_AHEAD, sizeof w->scales);
  UNROLL for (int half = 0; half < 2; half++) {
    totals[half] = add_block(totals[half], sums[half], planes, load_halves(w->scales[half]), scale);
  }
}

INLINE void product_decode(const ProductParams* p, const Task* task, int planes) {
  const size_t blocks = p->inputs / GROUP;
  const BlockScale* scales = block_scales(p->x, 1, p->inputs, planes);
  const Range tiles = tiles_of(p, task);
  for (size_t tile = tiles.begin; tile < tiles.end; tile++) {
    const WeightBlock* w = (const WeightBlock*)p->weights + tile * blocks;
    Floats totals[2] = {0};
    for (size_t block = 0; block < blocks; block++) {
      stream_block(w + block, (const int8_t*)p->x + block * planes * GROUP, scales[block], planes, totals);
    }
    store_tile(p, 0, tile, totals[0], totals[1]);
  }
}

static void product_decode_fast(const void* params, const Task* task) {
  product_decode(params, task, FAST_PLANES);
}

static void product_decode_exact(const void* params, const Task* task) {
  product_decode(params, task, EXACT_PLANES);
}
