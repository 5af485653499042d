// layer_norm, linear_arrange, linear, patch_prepare, patch_attend: the vision tower, in F32.
//
// Shapes  See src/graph/vision-ops.ts.
// Layout  In both matmuls a lane is a row, so nothing is summed across lanes. A strip is two vectors of
//         rows. `narrowed` is x as [strip, input, row], and `prepared` is [q k or v, head, paddedRows,
//         PATCH_HEAD]. Padding rows are zero.
// Work    layer_norm, patch_prepare  Row x.
//         linear_arrange             VISION_STRIP rows at x.
//         linear                     VISION_OUTPUTS outputs at x, VISION_ROWS rows at y. Weights are widened
//                                    into scratch, VISION_INPUTS inputs at a time.
//         patch_attend               VISION_ROWS queries at x, of head y. Each block of VISION_KEYS stays in
//                                    the first-level cache while every strip goes by.
// Bound   F32 multiplies.
// Oracle  src/graph/reference/vision.ts.

#include "functions.h"

// The register tile is BROADCASTS columns.
enum { STRIP = 2 * LANES, BROADCASTS = 6, TASK_STRIPS = VISION_ROWS / STRIP };
enum { PATCH_QUERIES, PATCH_KEYS, PATCH_VALUES, PATCH_PARTS };

// One value for each row of a strip.
typedef Floats Column[2];

// totals[n] += the sum over i of scalars[n * across + i * along] * columns[i].
INLINE void add_columns(Column* totals, const float* scalars, size_t across, size_t along,
                        const float* columns, size_t count) {
  Column sums[BROADCASTS];
  UNROLL for (int n = 0; n < 2 * BROADCASTS; n++) sums[n / 2][n % 2] = totals[n / 2][n % 2];
  ROLLED for (size_t i = 0; i < count; i++) {
    const Floats low = in_register(load(columns + i * STRIP));
    const Floats high = in_register(load(columns + i * STRIP + LANES));
    UNROLL for (int n = 0; n < BROADCASTS; n++) {
      const Floats scalar = splat(scalars[n * across + i * along]);
      sums[n][0] = mul_add(scalar, low, sums[n][0]);
      sums[n][1] = mul_add(scalar, high, sums[n][1]);
    }
  }
  UNROLL for (int n = 0; n < 2 * BROADCASTS; n++) totals[n / 2][n % 2] = sums[n / 2][n % 2];
}

static void layer_norm(const void* params, const Task* task) {
  const LayerNormParams* p = params;
  const size_t width = p->width;
  const float* x = p->x + task->x * width;
  Floats sum = {0}, squares = {0};
  for (size_t i = 0; i < width; i += LANES) sum += load(x + i);
  const float mean = sum_lanes(sum) / (float)width;
  for (size_t i = 0; i < width; i += LANES)
    squares = mul_add(load(x + i) - mean, load(x + i) - mean, squares);
  const float scale = 1 / sqrtf(sum_lanes(squares) / (float)width + p->epsilon);
  for (size_t i = 0; i < width; i += LANES) {
    store(p->out + task->x * width + i,
          mul_add((load(x + i) - mean) * scale, load(p->gain + i), load(p->shift + i)));
  }
}

static void linear_arrange(const void* params, const Task* task) {
  const LinearParams* p = params;
  const size_t inputs = p->inputs, first = (size_t)task->x * VISION_STRIP;
  for (size_t begin = 0; begin < inputs; begin += VISION_WIDTH_STEP) {
    for (size_t row = first; row < first + VISION_STRIP; row++) {
      float* to = (float*)p->narrowed + (row / STRIP * inputs + begin) * STRIP + row % STRIP;
      for (size_t i = 0; i < VISION_WIDTH_STEP; i++)
        to[i * STRIP] = row < p->rows ? p->x[row * inputs + begin + i] : 0;
    }
  }
}

INLINE Floats activate(Floats x, uint32_t activation) {
  if (activation == ACTIVATION_GELU_TANH) return x * sigmoid(1.59576912f * x * (1.0f + 0.044715f * x * x));
  if (activation == ACTIVATION_GELU_ERF) {
    for (int i = 0; i < LANES; i++) x[i] *= 0.5f * erfcf(-0.707106781f * x[i]);
  }
  return x;
}

typedef struct {
  float widened[VISION_OUTPUTS][VISION_INPUTS];
  Column totals[TASK_STRIPS][VISION_OUTPUTS];
} LinearScratch;
_Static_assert(sizeof(LinearScratch) <= VISION_SCRATCH, "The lowering reserves this much.");

static void linear(const void* params, const Task* task) {
  const LinearParams* p = params;
  LinearScratch* work = task->scratch;
  const size_t inputs = p->inputs, first_output = (size_t)task->x * VISION_OUTPUTS;
  const size_t first_row = (size_t)task->y * VISION_ROWS, rows = smaller(VISION_ROWS, p->rows - first_row);
  const size_t outputs = smaller(VISION_OUTPUTS, p->outputs - first_output);
  memset(work->totals, 0, sizeof work->totals);
  for (size_t begin = 0; begin < inputs; begin += VISION_INPUTS) {
    const size_t count = smaller(VISION_INPUTS, inputs - begin);
    for (size_t n = 0; n < VISION_OUTPUTS; n++) {
      const uint16_t* halves = p->weights + (first_output + smaller(n, outputs - 1)) * inputs + begin;
      for (size_t i = 0; i < count; i += LANES) store(work->widened[n] + i, load_halves(halves + i));
    }
    for (size_t row = 0; row < rows; row += STRIP) {
      const float* x = (const float*)p->narrowed + (first_row + row) * inputs + begin * STRIP;
      for (size_t n = 0; n < outputs; n += BROADCASTS)
        add_columns(work->totals[row / STRIP] + n, work->widened[n], VISION_INPUTS, 1, x, count);
    }
  }
  for (size_t row = 0; row < rows; row++) {
    const float* totals = (const float*)work->totals[row / STRIP] + row % STRIP;
    const size_t at = (first_row + row) * p->outputs + first_output;
    for (size_t n = 0; n < outputs; n += LANES) {
#define LANE_TOTAL(i) totals[(n + i) * STRIP]
      const Floats y =
          activate((Floats){EACH_LANE(LANE_TOTAL)} + load(p->biases + first_output + n), p->activation);
      store(p->out + at + n, p->hasResidual ? load(p->residual + at + n) + y : y);
    }
  }
}

INLINE float* prepared_row(const PatchAttentionParams* p, size_t part, size_t head, size_t row) {
  return (float*)p->prepared + ((part * p->heads + head) * p->paddedRows + row) * PATCH_HEAD;
}

static void patch_prepare(const void* params, const Task* task) {
  const PatchAttentionParams* p = params;
  const size_t row = task->x, pairs = PATCH_HEAD / 2;
  for (size_t unit = 0; unit < PATCH_PARTS * p->heads; unit++) {
    float* restrict to = prepared_row(p, 0, unit, row);
    if (row >= p->rows) {
      memset(to, 0, PATCH_HEAD * sizeof(float));
      continue;
    }
    const float* x = p->qkv + (row * PATCH_PARTS * p->heads + unit) * PATCH_HEAD;
    if (unit / p->heads == PATCH_VALUES) {
      memcpy(to, x, PATCH_HEAD * sizeof(float));
      continue;
    }
    const float *cosines = p->turns + row * PATCH_HEAD, *sines = cosines + pairs;
    for (size_t i = 0; i < pairs; i++) {
      to[i] = x[i] * cosines[i] - x[i + pairs] * sines[i];
      to[i + pairs] = x[i + pairs] * cosines[i] + x[i] * sines[i];
    }
  }
}

// The running softmax of a strip of queries.
typedef struct {
  Column queries[PATCH_HEAD], sums[PATCH_HEAD], best, total;
} PatchStrip;
_Static_assert(TASK_STRIPS * sizeof(PatchStrip) <= VISION_SCRATCH, "The lowering reserves this much.");

static void add_key_block(PatchStrip* strip, const float* keys, const float* values, size_t count) {
  Column scores[VISION_KEYS] = {0};
  for (size_t key = 0; key < count; key += BROADCASTS)
    add_columns(scores + key, keys + key * PATCH_HEAD, PATCH_HEAD, 1, (const float*)strip->queries,
                PATCH_HEAD);
  for (int side = 0; side < 2; side++) {
    Floats best = strip->best[side];
    for (size_t key = 0; key < count; key++) best = higher(best, scores[key][side]);
    const Floats fade = exponential(strip->best[side] - best);
    Floats total = strip->total[side] * fade;
    for (size_t key = 0; key < count; key++)
      total += scores[key][side] = exponential(scores[key][side] - best);
    for (size_t d = 0; d < PATCH_HEAD; d++) strip->sums[d][side] *= fade;
    strip->best[side] = best;
    strip->total[side] = total;
  }
  for (size_t d = 0; d < PATCH_HEAD; d += BROADCASTS)
    add_columns(strip->sums + d, values + d, 1, PATCH_HEAD, (const float*)scores, count);
}

static void patch_attend(const void* params, const Task* task) {
  const PatchAttentionParams* p = params;
  const size_t head = task->y, first = (size_t)task->x * VISION_ROWS,
               rows = smaller(VISION_ROWS, p->rows - first);
  PatchStrip* strips = memset(task->scratch, 0, TASK_STRIPS * sizeof(PatchStrip));
  for (size_t i = 0; i < TASK_STRIPS; i++) strips[i].best[0] = strips[i].best[1] = splat(-1e30f);
  for (size_t row = 0; row < rows; row++) {
    const float* query = prepared_row(p, PATCH_QUERIES, head, first + row);
    float* to = (float*)strips[row / STRIP].queries + row % STRIP;
    for (size_t d = 0; d < PATCH_HEAD; d++) to[d * STRIP] = query[d] * (1 / sqrtf(PATCH_HEAD));
  }
  for (size_t key = 0; key < p->rows; key += VISION_KEYS) {
    for (size_t row = 0; row < rows; row += STRIP) {
      add_key_block(strips + row / STRIP, prepared_row(p, PATCH_KEYS, head, key),
                    prepared_row(p, PATCH_VALUES, head, key), smaller(VISION_KEYS, p->rows - key));
    }
  }
  for (size_t row = 0; row < rows; row++) {
    const PatchStrip* strip = strips + row / STRIP;
    const float *sums = (const float*)strip->sums + row % STRIP,
                total = ((const float*)strip->total)[row % STRIP];
    float* out = p->out + ((first + row) * p->heads + head) * PATCH_HEAD;
    for (size_t d = 0; d < PATCH_HEAD; d++) out[d] = sums[d * STRIP] / total;
  }
}
