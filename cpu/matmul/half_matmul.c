// half_narrow_*, half_matmul_*: out = residual + W norm(x), or its gated form, for 16-bit weights.
//
// Shapes  See HalfMatmulOp in src/graph/half-ops.ts.
// Layout  Weights: see half.h. `narrowed` is [block][line][BLOCK_ROWS][LINE_WORDS], where a word is one F32
//         or two int16, so that a block's rows are at constant distances from one pointer.
// Work    half_narrow  Rows are divided along x. Its scratch holds a row as F32 and then as int16.
//         half_matmul  Tiles are divided along x, and runs of HALF_TASK_ROWS rows along y. Each output is
//                      summed in the order of its inputs, so no division changes a bit.
// Bound   Memory bandwidth up to about a block of rows, and multiplies beyond.
// Oracle  halfMatmul in src/graph/reference/half.ts.

#include "half_file.h"

enum { BLOCK_ROWS = REGISTERS == 32 ? 12 : 6, LINE_WORDS = 16, BLOCK_LINE = BLOCK_ROWS * LINE_WORDS };
// One sequential stream does not fill a core's memory queues, so a few rows meet several tiles at once.
enum { HALF_STREAMS = 6, HALF_AHEAD = 2048 };
_Static_assert(HALF_BLOCK_ROWS % BLOCK_ROWS == 0 && HALF_TASK_ROWS % BLOCK_ROWS == 0, "blocks are not cut");

INLINE size_t words_in_row(const HalfMatmulParams* p, bool integers) {
  return p->inputs / (integers ? 2 : 1);
}

INLINE void half_narrow(const HalfMatmulParams* p, const Task* task, bool integers) {
  const size_t inputs = p->inputs, words = words_in_row(p, integers);
  float* gained = task->scratch;
  const Range rows = share_of(task, p->rows);
  for (size_t row = rows.begin; row < rows.end; row++) {
    const float* x = p->x + row * inputs;
    float factor = 1;
    if (p->hasNorm) {
      factor = inverse_rms(x, inputs, p->epsilon);
      for (size_t i = 0; i < inputs; i += LANES) store(gained + i, load(x + i) * load(p->gain + i));
      x = gained;
    }
    const uint32_t* from = (const uint32_t*)x;
    if (integers) {
      const float step = step_within(x, inputs, INT16_MAX);
      round_to_shorts(x, inputs, step, (int16_t*)(gained + inputs));
      from = (const uint32_t*)(gained + inputs);
      factor *= step;
    }
    p->factors[row] = factor;
    uint32_t* to = (uint32_t*)p->narrowed + (row - row % BLOCK_ROWS) * words + row % BLOCK_ROWS * LINE_WORDS;
    for (size_t at = 0; at < words; at += LINE_WORDS) memcpy(to + at * BLOCK_ROWS, from + at, 4 * LINE_WORDS);
  }
}

// Stores a vector of one row's results from `column` on, as far as the row goes.
INLINE void store_results(const HalfMatmulParams* p, size_t row, size_t column, size_t width, Floats y) {
  const size_t at = row * width + column;
  if (column + LANES <= width) {
    store(p->out + at, p->hasResidual ? load(p->residual + at) + y : y);
    return;
  }
  for (size_t i = 0; column + i < width; i++)
    p->out[at + i] = p->hasResidual ? p->residual[at + i] + y[i] : y[i];
}

static __attribute__((noinline)) void finish_tile(const HalfMatmulParams* p, size_t tile, const float* steps,
                                                  size_t first_row, size_t rows, const Floats (*sums)[2]) {
  const size_t first = tile * HALF_OUTPUTS;
  const Floats scales[2] = {load(steps), load(steps + LANES)};
  for (size_t i = 0; i < rows; i++) {
    const size_t row = first_row + i;
    const Floats y[2] = {sums[i][0] * scales[0] * p->factors[row], sums[i][1] * scales[1] * p->factors[row]};
    if (p->gateUp) {
      store_results(p, row, first / 2, p->outputs / 2, silu(y[0]) * y[1]);
    } else {
      store_results(p, row, first, p->outputs, y[0]);
      store_results(p, row, first + LANES, p->outputs, y[1]);
    }
  }
}

INLINE Floats add_products(Floats sum, Floats weights, Floats value, bool integers) {
#if FAST_IS_INTEGER
  if (integers) return (Floats)dot_shorts((Ints)sum, (Ints)weights, (Ints)value);
#endif
  (void)integers;
  return mul_add(weights, value, sum);
}

// Which memory a block asks for as it goes: from `offset` bytes past its tile, `stride` more for each word.
typedef struct {
  size_t offset, stride;
} Lookahead;

// `rows` rows of one block times `tiles` tiles that lie `apart`. `from` is the first of them.
INLINE void multiply_block(const HalfMatmulParams* p, size_t tile, HalfTile from, size_t apart,
                           size_t first_row, Lookahead ahead, int tiles, int rows, bool integers) {
  const size_t words = words_in_row(p, integers), tile_halves = (size_t)HALF_OUTPUTS * p->inputs;
  const uint32_t* x = (const uint32_t*)p->narrowed + first_row * words;
  const uint16_t* w = from.weights;
  const size_t gap = apart * tile_halves;
  uintptr_t wanted = (uintptr_t)w + ahead.offset;
  UNROLL for (int t = 0; t < tiles; t++)
      prefetch_near(from.scales + t * apart * HALF_OUTPUTS, 0, 2 * sizeof(Floats));
  Floats sums[BLOCK_ROWS][2];
  UNROLL for (int i = 0; i < tiles * rows; i++) sums[i][0] = sums[i][1] = splat(0);
  for (size_t line = 0; line < words / LINE_WORDS; line++, x += BLOCK_LINE) {
    enum { AT_ONCE = 4 };
    ROLLED for (const uint32_t* at = x; at < x + LINE_WORDS; at += AT_ONCE) {
      UNROLL for (int word = 0; word < AT_ONCE; word++) {
        UNROLL for (int t = 0; t < tiles; t++) {
          // With one row, the processor's own prefetching of several streams is a quarter faster.
          if (rows > 1 && (integers || word % 2 == 0))
            prefetch((const void*)wanted, 2 * t * gap, 2 * PAIR_HALVES);
          const uint16_t* own = w + t * gap + place_in_tile(0, integers ? 2 * word : word, integers);
          const Floats weights[2] = {
              in_register(integers ? load((const float*)own) : load_halves(own)),
              in_register(integers ? load((const float*)own + LANES) : load_halves(own + 2 * LANES))};
          UNROLL for (int r = 0; r < rows; r++) {
            const Floats value = in_register((Floats)((Words){0} + at[r * LINE_WORDS + word]));
            UNROLL for (int v = 0; v < 2; v++) {
              Floats* sum = &sums[t * rows + r][v];
              *sum = in_register(add_products(*sum, weights[v], value, integers));
            }
          }
        }
        if (integers || word % 2 == 1) wanted += ahead.stride;
      }
      w += (integers ? AT_ONCE : AT_ONCE / 2) * PAIR_HALVES;
    }
  }
  Floats results[BLOCK_ROWS][2];
  UNROLL for (int i = 0; i < tiles * rows; i++) {
    UNROLL for (int v = 0; v < 2; v++) results[i][v] =
        integers ? __builtin_convertvector((Ints)sums[i][v], Floats) : sums[i][v];
  }
  for (int t = 0; t < tiles; t++)
    finish_tile(p, tile + t * apart, from.scales + t * apart * HALF_OUTPUTS, first_row, rows,
                results + t * rows);
}

// Streams all but the last few of the tiles past `rows` rows, and returns the first that is left.
INLINE size_t stream_tiles(const HalfMatmulParams* p, Range tiles, int rows, int most, bool integers) {
  const int streams = BLOCK_ROWS / rows < most ? BLOCK_ROWS / rows : most;
  const size_t each = (tiles.end - tiles.begin) / streams;
  const Lookahead ahead = {HALF_AHEAD, 2 * PAIR_HALVES};
  for (size_t tile = tiles.begin; tile < tiles.begin + each; tile++) {
    const HalfTile from = loaded_tile((HalfTile){p->weights, p->scales}, tile, p->inputs);
    multiply_block(p, tile, from, each, 0, ahead, streams, rows, integers);
  }
  return tiles.begin + streams * each;
}

INLINE void half_matmul(const HalfMatmulParams* p, const Task* task, bool integers) {
  Range tiles = share_of(task, (p->outputs + HALF_OUTPUTS - 1) / HALF_OUTPUTS);
  const bool in_files = is_in_files(p->origin);
  if (!in_files && p->rows == 1) tiles.begin = stream_tiles(p, tiles, 1, HALF_STREAMS, integers);
  if (!in_files && p->rows == 1) tiles.begin = stream_tiles(p, tiles, 1, HALF_STREAMS / 2, integers);
  if (!in_files && p->rows == 2) tiles.begin = stream_tiles(p, tiles, 2, HALF_STREAMS / 2, integers);
  if (!in_files && p->rows == 3) tiles.begin = stream_tiles(p, tiles, 3, HALF_STREAMS / 2, integers);
  const size_t first = (size_t)task->y * HALF_TASK_ROWS, end = smaller(first + HALF_TASK_ROWS, p->rows);
  // The blocks that meet one tile take turns to ask for the next, so that it arrives at an even rate.
  const size_t blocks = (end - first + BLOCK_ROWS - 1) / BLOCK_ROWS,
               tile_bytes = 2 * HALF_OUTPUTS * (size_t)p->inputs;
  const size_t stride = in_files ? 0 : (2 * PAIR_HALVES + blocks - 1) / blocks;
  for (size_t tile = tiles.begin; tile < tiles.end; tile++) {
    const HalfTile from =
        tile_of((HalfTile){p->weights, p->scales}, p->origin, tile, p->inputs, integers, task);
    Lookahead ahead = {blocks == 1 ? HALF_AHEAD : tile_bytes, stride};
    for (size_t row = first; row < end; row += BLOCK_ROWS, ahead.offset += stride * p->inputs / 2) {
      const size_t count = smaller(BLOCK_ROWS, end - row);
      UNROLL for (int rows = 1; rows <= BLOCK_ROWS; rows++) {
        if (count == (size_t)rows) multiply_block(p, tile, from, 0, row, ahead, 1, rows, integers);
      }
    }
  }
}

static void half_narrow_fast(const void* p, const Task* task) { half_narrow(p, task, FAST_IS_INTEGER); }
static void half_narrow_exact(const void* p, const Task* task) { half_narrow(p, task, false); }
static void half_matmul_exact(const void* p, const Task* task) { half_matmul(p, task, false); }

static void half_matmul_fast(const void* p, const Task* task) {
  if (FAST_IS_INTEGER)
    half_matmul(p, task, true);
  else
    half_matmul_exact(p, task);
}
