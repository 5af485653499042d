// matmul_prefill_amx_*: out = residual + W x, or its gated form, on AMX.
//
// Shapes  x [rows, inputs], W [outputs, inputs], out [rows, outputs], or half as wide for gate/up.
// Layout  See matmul.h and panel.h. The last band reads up to AMX_PLANES planes past x, which the lowering
//         pads, and their totals are never stored.
// Work    Strips are divided along x. A step multiplies a band of AMX_PLANES planes by one block of a tile.
//         Each block has its own scales, so its sums go through memory to the vector units, which add them
//         to the totals during the next step.
// Bound   AMX, which stores its sums after every second multiplication.
// Oracle  matmul in src/graph/reference/linear.ts.

#include "../isa/amx.h"
#include "panel.h"

_Static_assert(AMX_PLANES == 16 && AMX_PLANES <= PANEL_ROWS, "A band fills a register, and has totals.");

typedef Ints BandSums[AMX_PLANES][2];

// The step whose sums are not yet in the totals.
typedef struct {
  BandSums* sums;
  Floats weight_scales[2];
  const BlockScale* scales;
  RowTotals* totals;
  size_t tile;
} Pending;

// A band's sums are added a quarter at a time, between the multiplications that they overlap.
INLINE void add_pending(const Pending* last, int quarter, int planes) {
  const int rows = AMX_PLANES / 4 / planes;
  UNROLL for (int i = 0; i < rows; i++) {
    const int row = quarter * rows + i;
    const float scale = last->scales[row].scale;
    UNROLL for (int half = 0; half < 2; half++) {
      Ints sum = (*last->sums)[row * planes][half];
      if (planes == EXACT_PLANES) sum += (*last->sums)[row * planes + 1][half] * (int32_t)HIGH_PLANE;
      Floats* total = &last->totals[row][last->tile][half];
      *total = add_scaled(*total, sum, last->weight_scales[half] * scale);
    }
  }
}

// Registers 4 and 5 hold the band's inputs, and 6 and 7 take the weights. AMX does not rename registers, so
// steps take turns with two pairs for their sums.
#define MULTIPLY_TILE(first, second, w, to)                 \
  do {                                                      \
    AMX_ZERO(first);                                        \
    AMX_LOAD(6, &w->codes[0][0], sizeof *w->codes);         \
    AMX_DOT(first, 4, 6);                                   \
    add_pending(last, 0, planes);                           \
    AMX_ZERO(second);                                       \
    AMX_LOAD(7, &w->codes[0][1], sizeof *w->codes);         \
    AMX_DOT(second, 4, 7);                                  \
    add_pending(last, 1, planes);                           \
    AMX_LOAD(6, &w->codes[QUADS / 2][0], sizeof *w->codes); \
    AMX_DOT(first, 5, 6);                                   \
    add_pending(last, 2, planes);                           \
    AMX_LOAD(7, &w->codes[QUADS / 2][1], sizeof *w->codes); \
    AMX_DOT(second, 5, 7);                                  \
    add_pending(last, 3, planes);                           \
    AMX_STORE(&to[0][0], sizeof *to, first);                \
    AMX_STORE(&to[0][1], sizeof *to, second);               \
  } while (0)

INLINE void multiply_bands(Panel* s, UnpackedStrip weights, BandSums sums[2], Pending* last, int planes) {
  for (size_t row = 0; row < s->rows; row += AMX_PLANES / planes) {
    ROLLED for (size_t block = 0; block < s->blocks; block++) {
      const size_t at = block * s->rows + row;
      const int8_t* x = s->x + at * planes * GROUP;
      AMX_LOAD(4, x, GROUP);
      AMX_LOAD(5, x + GROUP / 2, GROUP);
      prefetch_step(s);
      UNROLL for (size_t tile = 0; tile < STRIP_TILES; tile++) {
        const UnpackedBlock* w = &weights[block][tile];
        if (tile % 2 == 0) {
          MULTIPLY_TILE(0, 1, w, sums[0]);
        } else {
          MULTIPLY_TILE(2, 3, w, sums[1]);
        }
        *last =
            (Pending){sums + tile % 2, {w->scales[0], w->scales[1]}, s->scales + at, s->totals + row, tile};
      }
    }
  }
}

INLINE void matmul_prefill_amx(const MatmulParams* p, const Task* task, int planes, Layout layout) {
  // The first step has none before it, and adds zeros to totals that nobody reads.
  static const BlockScale no_scales[AMX_PLANES];
  RowTotals unread[AMX_PLANES] = {0};
  BandSums sums[2] = {0};
  Pending last = {.sums = sums + 1, .scales = no_scales, .totals = unread};

  Panel panel = open_panel(p, task, planes, layout, AMX_PLANES);
  UnpackedStrip weights;
  amx_begin();
  while (unpack_strip(&panel, 1, weights)) multiply_bands(&panel, weights, sums, &last, planes);
  amx_end();
  UNROLL for (int quarter = 0; quarter < 4; quarter++) add_pending(&last, quarter, planes);
  store_panel(&panel);
}

MATMUL_KERNELS(matmul_prefill_amx)
