// How the matmuls of many rows walk their weights.
//
// A task has a panel of at most PANEL outputs, whose F32 totals stay in the second-level cache. It takes the
// inputs a chunk of blocks at a time. Each strip of the panel is unpacked to bytes once for a chunk, and
// stays in the first-level cache while every row goes by.

#ifndef MLXFAST_CPU_PANEL_H
#define MLXFAST_CPU_PANEL_H

#include "trits.h"

enum { STRIP_TILES = PANEL_STRIP / TILE, CHUNK_BLOCKS = 2 };

typedef struct {
  Floats scales[2];
  Words codes[QUADS][2];
} UnpackedBlock;

typedef Floats RowTotals[STRIP_TILES][2];

// Memory that is asked for a few lines at each step, so that it arrives at an even rate.
typedef struct {
  const char* next;
  size_t lines;
} Wanted;

typedef UnpackedBlock UnpackedStrip[CHUNK_BLOCKS][STRIP_TILES];

typedef struct {
  const MatmulParams* p;
  int planes;
  Layout layout;
  Range strips;
  // [strip][height]
  RowTotals* all_totals;
  // The padded rows, and the steps in which a strip meets a chunk, by which prefetches are paced.
  size_t height, steps;
  size_t next_chunk, next_strip;

  // The rest is of the strip and chunk that were last unpacked.
  size_t blocks, rows;
  const int8_t* x;
  const BlockScale* scales;
  RowTotals* totals;
  // The first tile of the strip that comes next, and the next chunk of x.
  Wanted wanted_weights, wanted_x;
} Panel;

INLINE Wanted in_steps(const void* from, size_t bytes, size_t steps) {
  return (Wanted){from, (bytes + steps * CACHE_LINE - 1) / (steps * CACHE_LINE)};
}

INLINE void prefetch_step(Panel* s) {
  const size_t tile_bytes = s->p->inputs / GROUP * block_bytes(s->layout);
  ROLLED for (size_t i = 0; i < s->wanted_weights.lines; i++, s->wanted_weights.next += CACHE_LINE) {
    UNROLL for (int tile = 0; tile < STRIP_TILES; tile++)
        prefetch(s->wanted_weights.next, tile * tile_bytes, 1);
  }
  ROLLED for (size_t i = 0; i < s->wanted_x.lines; i++, s->wanted_x.next += CACHE_LINE) {
    prefetch(s->wanted_x.next, 0, 1);
  }
}

INLINE void unpack(const WeightBlock* restrict w, int8_t bias, UnpackedBlock* restrict out) {
  typedef int8_t Bytes __attribute__((vector_size(sizeof(Words))));
  UNROLL for (int half = 0; half < 2; half++) out->scales[half] = load_halves(w->scales[half]);
  UNROLL for (int step = 0; step < STEPS; step++) {
    UNROLL for (int quad = 0; quad < 4; quad++) {
      UNROLL for (int half = 0; half < 2; half++) {
        out->codes[4 * step + quad][half] =
            (Words)((Bytes)(w->codes[step][half] >> 2 * quad & LOW_CODES) - bias);
      }
    }
  }
}

INLINE Panel open_panel(const MatmulParams* p, const Task* task, int planes, Layout layout, int step_planes) {
  const Range strips = share_of(task, (tile_count(p) + STRIP_TILES - 1) / STRIP_TILES);
  const size_t rows = p->rows, height = (rows + PANEL_ROWS - 1) / PANEL_ROWS * PANEL_ROWS;
  return (Panel){
      .p = p,
      .planes = planes,
      .layout = layout,
      .strips = strips,
      .all_totals = memset(task->scratch, 0, (strips.end - strips.begin) * height * sizeof(RowTotals)),
      .height = height,
      .steps = CHUNK_BLOCKS * ((rows * planes + step_planes - 1) / step_planes),
      .next_strip = strips.begin,
      .rows = rows,
  };
}

// Unpacks the next strip, or returns false after the last. `bias` is subtracted from each code: with 1, it
// becomes its weight as a signed byte.
INLINE bool unpack_strip(Panel* s, int8_t bias, UnpackedStrip weights) {
  const MatmulParams* p = s->p;
  const size_t chunk = s->next_chunk, strip = s->next_strip, x_bytes = s->rows * s->planes * GROUP;
  if (chunk == p->inputs / GROUP) return false;
  if (strip == s->strips.begin) {
    s->blocks = smaller(CHUNK_BLOCKS, p->inputs / GROUP - chunk);
    s->x = (const int8_t*)p->x + chunk * x_bytes;
    s->scales = block_scales(p->x, s->rows, p->inputs, s->planes) + chunk * s->rows;
    s->wanted_x =
        in_steps(s->x + s->blocks * x_bytes, CHUNK_BLOCKS * x_bytes, (s->strips.end - strip) * s->steps);
  }
  ROLLED for (size_t i = 0; i < s->blocks * STRIP_TILES; i++) {
    // A short last strip repeats the matrix's last tile.
    const size_t tile = smaller(strip * STRIP_TILES + i % STRIP_TILES, tile_count(p) - 1);
    WeightBlock spare;
    unpack(as_codes(weight_block(p, s->layout, tile, chunk + i / STRIP_TILES), s->layout, &spare), bias,
           &weights[i / STRIP_TILES][i % STRIP_TILES]);
  }
  s->totals = s->all_totals + (strip - s->strips.begin) * s->height;
  if (++s->next_strip == s->strips.end) {
    s->next_strip = s->strips.begin;
    s->next_chunk += s->blocks;
  }
  s->wanted_weights = in_steps(weight_block(p, s->layout, s->next_strip * STRIP_TILES, s->next_chunk),
                               CHUNK_BLOCKS * block_bytes(s->layout), s->steps);
  return true;
}

INLINE void store_panel(const Panel* s) {
  const size_t first = s->strips.begin * STRIP_TILES,
               end = smaller(s->strips.end * STRIP_TILES, tile_count(s->p));
  for (size_t row = 0; row < s->rows; row++) {
    for (size_t i = 0; i < end - first; i++) {
      const Floats* total = s->all_totals[i / STRIP_TILES * s->height + row][i % STRIP_TILES];
      store_tile(s->p, row, first + i, total[0], total[1]);
    }
  }
}

#endif
