// half_repack_*, half_embed_*: a BF16 or F16 matrix into tiles, and rows of it back out.
//
// Shapes  See HalfRepack in src/backends/params.ts, and HalfEmbedOp in src/graph/half-ops.ts.
// Layout  See half.h. The scratch of half_repack holds one row as F32 and then in 16 bits.
// Work    half_repack  Tiles are divided along x.
//         half_embed   Row x.
// Bound   half_repack: the first touch of each page of the matrix.
// Oracle  src/graph/reference/half.ts.

#include "half.h"

// Returns the row's scale, which is NaN or infinite if any of its weights is.
INLINE float narrow_weights(const float* restrict row, size_t count, bool integers, uint16_t* restrict to) {
  const float largest = largest_magnitude(row, count);
  if (!isfinite(largest)) return NAN;
  if (integers) {
    const float step = fmaxf(step_within(row, count, UINT16_MAX), largest / INT16_MAX);
    round_to_shorts(row, count, step, (int16_t*)to);
    return step;
  }
  // The largest weight lands between 2^15 and 2^16, where both formats' values are below F16's greatest.
  const float scale = ldexpf(1, ilogbf(fmaxf(largest, 0x1p-100f)) - 15), inverse = 1 / scale;
  for (size_t i = 0; i < count; i++) to[i] = to_half(row[i] * inverse);
  return scale;
}

INLINE void half_repack(const HalfRepackParams* p, const Task* task, bool integers) {
  const size_t inputs = p->inputs;
  float* floats = task->scratch;
  uint16_t* halves = (uint16_t*)(floats + inputs);
  const Range tiles = share_of(task, p->rows / HALF_OUTPUTS);
  for (size_t stored = tiles.begin * HALF_OUTPUTS; stored < tiles.end * HALF_OUTPUTS; stored++) {
    const size_t tile = stored / HALF_OUTPUTS, output = stored % HALF_OUTPUTS;
    const size_t row = p->paired ? output / LANES * (p->rows / 2) + tile * LANES + output % LANES : stored;
    const uint16_t* from = p->source + row * inputs;
    for (size_t i = 0; i < inputs; i += LANES)
      store(floats + i, p->isBf16 ? load_bf16(from + i) : load_halves(from + i));
    p->scales[stored] = narrow_weights(floats, inputs, integers, halves);
    uint16_t* to = p->weights + tile * HALF_OUTPUTS * inputs + place_in_tile(output, 0, integers);
    for (size_t pair = 0; pair < inputs / 2; pair++, to += PAIR_HALVES) {
      if (integers) {
        memcpy(to, halves + 2 * pair, 4);
      } else {
        to[0] = halves[2 * pair];
        to[LANES] = halves[2 * pair + 1];
      }
    }
  }
}

INLINE void half_embed(const HalfEmbedParams* p, const Task* task, bool integers) {
  const size_t token = (size_t)p->tokens[task->x], width = p->width, output = token % HALF_OUTPUTS;
  const uint16_t* tile = p->weights + (token - output) * width;
  for (size_t at = 0; at < width; at += LANES) {
    uint16_t halves[LANES];
    Floats shorts;
    for (size_t i = 0; i < LANES; i++) {
      halves[i] = tile[place_in_tile(output, at + i, integers)];
      shorts[i] = (int16_t)halves[i];
    }
    store(p->out + task->x * width + at, (integers ? shorts : load_halves(halves)) * p->scales[token]);
  }
}

static void half_repack_fast(const void* p, const Task* task) { half_repack(p, task, FAST_IS_INTEGER); }
static void half_repack_exact(const void* p, const Task* task) { half_repack(p, task, false); }
static void half_embed_fast(const void* p, const Task* task) { half_embed(p, task, FAST_IS_INTEGER); }
static void half_embed_exact(const void* p, const Task* task) { half_embed(p, task, false); }
