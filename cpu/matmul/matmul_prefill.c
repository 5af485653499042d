// matmul_prefill_*: out = residual + W x, or its gated form, for many rows.
//
// Shapes  x [rows, inputs], W [outputs, inputs], out [rows, outputs], or half as wide for gate/up.
// Layout  See matmul.h and panel.h.
// Work    Strips are divided along x. A step takes one block past as many rows as have their sums in
//         registers.
// Bound   Integer multiplies: rows * planes for each weight.
// Oracle  matmul in src/graph/reference/linear.ts.

#include "panel.h"

// On AVX-512, 24 sums need fewer loads than 16. NEON needs those registers for its inputs.
enum { STEP_TILES = LANES == 16 ? 2 : 1, STEP_PLANES = LANES == 16 ? 6 : PANEL_PLANES };

// Adds one block of STEP_TILES tiles from `first` on to the totals of `rows` rows.
INLINE void multiply_tiles(const UnpackedBlock* w, size_t first, const int8_t* x, const BlockScale* scales,
                           int rows, int planes, RowTotals* totals) {
  enum { VECTORS = 2 * STEP_TILES };
  Partial sums[VECTORS][STEP_PLANES];
  UNROLL for (int i = 0; i < rows * planes; i++) {
    const int32_t start = WIDE_PARTIALS && i % planes == 0 ? scales[i / planes].offset : 0;
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v][i] = (Partial)((Ints){0} + start);
  }
  ROLLED for (int step = 0; step < STEPS; step++) {
    UNROLL for (int quad = 0; quad < 4; quad++) {
      Words codes[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) codes[v] =
          loaded_here(&w[first + v / 2].codes[4 * step + quad][v % 2]);
      UNROLL for (int i = 0; i < rows * planes; i++) {
        const Inputs inputs = load_inputs(x + i * GROUP + step * STEP_INPUTS);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[v][i] = dot(sums[v][i], codes[v], inputs, quad);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[v][i] = summed_here(sums[v][i]);
      }
    }
  }
  UNROLL for (int row = 0; row < rows; row++) {
    const BlockScale scale = {scales[row].scale, WIDE_PARTIALS ? 0 : scales[row].offset};
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Floats* total = &totals[row][first + v / 2][v % 2];
      *total = add_block(*total, &sums[v][row * planes], planes, w[first + v / 2].scales[v % 2], scale);
    }
  }
}

INLINE void multiply_rows(Panel* s, UnpackedStrip weights, size_t row, int rows, int planes) {
  ROLLED for (size_t block = 0; block < s->blocks; block++) {
    const size_t at = block * s->rows + row;
    const int8_t* x = s->x + at * planes * GROUP;
    prefetch_step(s);
    prefetch_near(x, STEP_PLANES * GROUP, rows * planes * GROUP);
    ROLLED for (size_t tile = 0; tile < STRIP_TILES; tile += STEP_TILES) {
      multiply_tiles(weights[block], tile, x, s->scales + at, rows, planes, s->totals + row);
    }
  }
}

INLINE void matmul_prefill(const MatmulParams* p, const Task* task, int planes, Layout layout) {
  Panel panel = open_panel(p, task, planes, layout, STEP_PLANES);
  UnpackedStrip weights;
  while (unpack_strip(&panel, 0, weights)) {
    IN_ROW_GROUPS(panel.rows, planes, STEP_PLANES, multiply_rows(&panel, weights, row, group, planes));
  }
  store_panel(&panel);
}

MATMUL_KERNELS(matmul_prefill)
