// rotate_fast, rotate_exact: out = quantise(H(signs * prologue(x))).
//
// Shapes  x [rows, width]. width is a multiple of GROUP and of the block.
// Layout  out is a rotated tensor, as matmul.h describes: 8 or 16 bits, with one scale per GROUP.
// Work    The Hadamard blocks of row y are divided along x. Each task takes the whole row's norm itself.
// Bound   Latency when decoding. Negligible beside the matmul in prefill.
// Oracle  rotate in src/graph/reference/linear.ts.

#include "matmul/matmul.h"

// One run of signs * prologue(x). `row_scale` is the inverse RMS of the row, for PROLOGUE_NORM.
static void run_prologue(const RotateParams* p, size_t row, size_t column, float row_scale, Floats* block) {
  for (size_t head = column; head < column + run_of(p->block); head += DELTA_HEAD) {
    const float* x = p->x + row * p->width + head;
    if (p->prologue == PROLOGUE_GATED_HEAD_NORM) {
      const float* gate = p->gate + (row + 1) * p->gateStride - p->width + head;
      const float scale = inverse_rms(x, DELTA_HEAD, p->epsilon);
      for (size_t i = 0; i < DELTA_HEAD; i += LANES) {
        *block++ =
            with_signs(load(x + i) * scale * load(p->gain + i) * silu(load(gate + i)), p->signs, head + i);
      }
    } else if (p->prologue == PROLOGUE_NORM) {
      for (size_t i = 0; i < DELTA_HEAD; i += LANES) {
        *block++ = with_signs(load(x + i) * row_scale * load(p->gain + head + i), p->signs, head + i);
      }
    } else {
      for (size_t i = 0; i < DELTA_HEAD; i += LANES) *block++ = with_signs(load(x + i), p->signs, head + i);
    }
  }
}

INLINE BlockScale quantise(const Floats* vectors, int planes, int8_t* restrict out) {
  const float largest = largest_magnitude(vectors, GROUP);
  const float limit = planes == EXACT_PLANES ? 127 * HIGH_PLANE : 127;
  const float inverse = largest > 1e-30f ? limit / largest : 0;
  int32_t bits[GROUP];
  for (size_t i = 0; i < GROUP / LANES; i++) {
    const Floats rounded = mul_add(vectors[i], splat(inverse), splat(ROUNDER));
    memcpy(bits + i * LANES, &rounded, sizeof rounded);
  }
  int32_t sum = 0;
  for (size_t i = 0; i < GROUP; i++) {
    const int16_t n = (int16_t)bits[i];
    sum += n;
    out[i] = (int8_t)n;
    if (planes == EXACT_PLANES) out[GROUP + i] = (int8_t)((n + HIGH_PLANE / 2) >> 8);
  }
  return (BlockScale){largest / limit, -sum};
}

INLINE void rotate(const RotateParams* p, const Task* task, int planes) {
  const size_t row = task->y;
  const float row_scale =
      p->prologue == PROLOGUE_NORM ? inverse_rms(p->x + row * p->width, p->width, p->epsilon) : 1;
  BlockScale* scales = block_scales(p->out, p->rows, p->width, planes);
  const size_t run = run_of(p->block);
  const Range mine = share_of(task, p->width / run);
  for (size_t column = mine.begin * run; column < mine.end * run; column += run) {
    Floats block[MAX_HADAMARD_BLOCK / LANES];
    run_prologue(p, row, column, row_scale, block);
    hadamard(block, (int)p->block);
    for (size_t i = 0; i < run; i += GROUP) {
      const size_t at = (column + i) / GROUP * p->rows + row;
      scales[at] = quantise(block + i / LANES, planes, (int8_t*)p->out + at * planes * GROUP);
    }
  }
}

static void rotate_fast(const void* params, const Task* task) { rotate(params, task, FAST_PLANES); }

static void rotate_exact(const void* params, const Task* task) { rotate(params, task, EXACT_PLANES); }
