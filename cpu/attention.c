// attention_prepare, attention_attend, attention_merge: gated causal attention over a paged F16 cache.
//
// Shapes  See AttentionOp in src/graph/ops.ts.
// Layout  queries is F32 [rows, heads, ATTENTION_HEAD]. partials is [rows, splits, heads] of Softmax.
// Work    prepare  KV head x of row y: norms and turns its queries and key, and stores the key and value.
//         attend   Rows are divided along x, for KV head y. Split z takes every `splits`-th block of the
//                  cache, so what it sums depends on the row's index alone. Query heads share each load.
//         merge    The heads of KV head x, in row y: joins the splits in order, and applies the gate.
// Bound   Multiplies: 2 * ATTENTION_HEAD for each head and cached token.
// Oracle  src/graph/reference/attention.ts.

#include "functions.h"

enum { KEYS, VALUES };
// The register tiles: this many heads by this many keys, or by this many vectors of a value.
enum { HEADS_AT_ONCE = 3, TILE_WIDTH = 4 };

// A softmax under way: values and total are weighted by e^(score - best).
typedef struct {
  _Alignas(CACHE_LINE) float values[ATTENTION_HEAD];
  float best, total;
} Softmax;
_Static_assert(sizeof(Softmax) == SOFTMAX_WORDS * sizeof(float), "The lowering sizes partials.");

static uint16_t* cache_block(const AttentionParams* p, int32_t slot, size_t block, size_t side,
                             size_t kv_head) {
  const size_t pooled = (size_t)p->blockTable[(size_t)slot * p->blocksPerSlot + block];
  return p->pool + ((2 * pooled + side) * p->kvHeads + kv_head) * KV_BLOCK * ATTENTION_HEAD;
}

static const float* mixed_part(const AttentionParams* p, size_t row, size_t part) {
  return p->mixed + (row * 2 * (p->heads + p->kvHeads) + part) * ATTENTION_HEAD;
}

typedef struct {
  float cos[ATTENTION_HEAD / 2], sin[ATTENTION_HEAD / 2];
} Turns;

static void norm_and_turn(const AttentionParams* p, const float* x, const float* gain, const Turns* turns,
                          float* restrict out) {
  const float scale = inverse_rms(x, ATTENTION_HEAD, p->epsilon);
  for (size_t i = 0; i < ATTENTION_HEAD; i += LANES) store(out + i, load(x + i) * scale * load(gain + i));
  for (size_t i = 0, pairs = p->ropePairs; i < pairs; i++) {
    const float a = out[i], b = out[i + pairs];
    out[i] = a * turns->cos[i] - b * turns->sin[i];
    out[i + pairs] = b * turns->cos[i] + a * turns->sin[i];
  }
}

static void attention_prepare(const void* params, const Task* task) {
  const AttentionParams* p = params;
  const size_t kv_head = task->x, row = task->y, group = p->heads / p->kvHeads;
  const RowRecord record = p->rowRecords[row];
  if (record.slot < 0) return;

  const int32_t positions[] = {record.timeAt, record.heightAt, record.widthAt};
  Turns turns;
  for (size_t i = 0; i < p->ropePairs; i++) {
    const float angle = (float)positions[p->axes[i]] * p->frequencies[i];
    turns.cos[i] = cosf(angle);
    turns.sin[i] = sinf(angle);
  }
  for (size_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
    float* query = (float*)p->queries + (row * p->heads + head) * ATTENTION_HEAD;
    norm_and_turn(p, mixed_part(p, row, 2 * head), p->queryGain, &turns, query);
  }

  float key[ATTENTION_HEAD];
  norm_and_turn(p, mixed_part(p, row, 2 * p->heads + kv_head), p->keyGain, &turns, key);
  const float* entries[] = {[KEYS] = key, [VALUES] = mixed_part(p, row, 2 * p->heads + p->kvHeads + kv_head)};
  const size_t index = (size_t)record.index;
  for (size_t side = KEYS; side <= VALUES; side++) {
    uint16_t* to =
        cache_block(p, record.slot, index / KV_BLOCK, side, kv_head) + index % KV_BLOCK * ATTENTION_HEAD;
    for (size_t i = 0; i < ATTENTION_HEAD; i++) to[i] = to_half(entries[side][i]);
  }
}

// The visible tokens of one block of one KV head. The entries after them may hold anything.
typedef struct {
  const uint16_t *keys, *values;
  size_t count;
} Visible;

INLINE void score_keys(const float* queries, int heads, Visible block, float scores[][KV_BLOCK]) {
  for (size_t first = 0; first < block.count; first += TILE_WIDTH) {
    const uint16_t* keys = block.keys + first * ATTENTION_HEAD;
    Floats sums[HEADS_AT_ONCE][TILE_WIDTH] = {0};
    for (size_t i = 0; i < ATTENTION_HEAD; i += LANES) {
      // The values are read next, and in an order that hardware does not foresee.
      prefetch(block.values + first * ATTENTION_HEAD + i * TILE_WIDTH, 0, TILE_WIDTH * LANES * sizeof *keys);
      prefetch(keys + (ATTENTION_HEAD + i) * TILE_WIDTH, 0, TILE_WIDTH * LANES * sizeof *keys);
      UNROLL for (int t = 0; t < TILE_WIDTH; t++) {
        const Floats key = load_halves(keys + t * ATTENTION_HEAD + i);
        UNROLL for (int h = 0; h < heads; h++) {
          sums[h][t] = mul_add(load(queries + h * ATTENTION_HEAD + i), key, sums[h][t]);
        }
      }
    }
    UNROLL for (int h = 0; h < heads; h++) {
      UNROLL for (int t = 0; t < TILE_WIDTH; t++) {
        scores[h][first + t] = sum_lanes(sums[h][t]) * (1 / sqrtf(ATTENTION_HEAD));
      }
    }
  }
}

// Turns scores into weights, and returns the factor by which the earlier sums shrink.
static float weigh_scores(float scores[KV_BLOCK], size_t count, Softmax* softmax) {
  for (size_t t = count; t < KV_BLOCK; t++) scores[t] = -INFINITY;
  Floats highest = splat(softmax->best), total = {0};
  for (size_t t = 0; t < KV_BLOCK; t += LANES) highest = higher(highest, load(scores + t));
  UNROLL for (int span = LANES / 2; span > 0; span /= 2) highest = higher(highest, swap_lanes(highest, span));
  const float best = highest[0], shrink = expf(softmax->best - best);
  for (size_t t = 0; t < KV_BLOCK; t += LANES) {
    const Floats weights = exponential(load(scores + t) - best);
    store(scores + t, weights);
    total += weights;
  }
  softmax->best = best;
  softmax->total = softmax->total * shrink + sum_lanes(total);
  return shrink;
}

INLINE void attend_block(const float* queries, int heads, Visible block, Softmax* softmax) {
  float weights[HEADS_AT_ONCE][KV_BLOCK], shrink[HEADS_AT_ONCE];
  score_keys(queries, heads, block, weights);
  for (int h = 0; h < heads; h++) shrink[h] = weigh_scores(weights[h], block.count, softmax + h);

  for (size_t first = 0; first < ATTENTION_HEAD; first += TILE_WIDTH * LANES) {
    Floats sums[HEADS_AT_ONCE][TILE_WIDTH];
    UNROLL for (int h = 0; h < heads; h++) {
      UNROLL for (int i = 0; i < TILE_WIDTH; i++) sums[h][i] =
          load(softmax[h].values + first + i * LANES) * shrink[h];
    }
    for (size_t t = 0; t < block.count; t++) {
      UNROLL for (int i = 0; i < TILE_WIDTH; i++) {
        const Floats value = load_halves(block.values + t * ATTENTION_HEAD + first + i * LANES);
        UNROLL for (int h = 0; h < heads; h++) sums[h][i] = mul_add(splat(weights[h][t]), value, sums[h][i]);
      }
    }
    UNROLL for (int h = 0; h < heads; h++) {
      UNROLL for (int i = 0; i < TILE_WIDTH; i++) store(softmax[h].values + first + i * LANES, sums[h][i]);
    }
  }
}

static Softmax* softmax_of(const AttentionParams* p, size_t row, size_t split, size_t head) {
  return (Softmax*)p->partials + (row * p->splits + split) * p->heads + head;
}

static void attention_attend(const void* params, const Task* task) {
  const AttentionParams* p = params;
  const size_t kv_head = task->y, split = task->z, group = p->heads / p->kvHeads;
  const Range rows = share_of(task, p->rows);
  bool more = true;
  for (size_t block = split; more; block += p->splits) {
    more = false;
    for (size_t row = rows.begin; row < rows.end; row++) {
      const RowRecord record = p->rowRecords[row];
      if (record.slot < 0 || (size_t)record.index < block * KV_BLOCK) continue;
      more = true;
      const Visible visible = {
          .keys = cache_block(p, record.slot, block, KEYS, kv_head),
          .values = cache_block(p, record.slot, block, VALUES, kv_head),
          .count = smaller(KV_BLOCK, (size_t)record.index + 1 - block * KV_BLOCK),
      };
      const float* queries = (const float*)p->queries + (row * p->heads + kv_head * group) * ATTENTION_HEAD;
      Softmax* softmax = softmax_of(p, row, split, kv_head * group);
      if (block == split) {
        for (size_t h = 0; h < group; h++) softmax[h] = (Softmax){.best = -INFINITY};
      }
      size_t h = 0;
      for (; h + HEADS_AT_ONCE <= group; h += HEADS_AT_ONCE) {
        attend_block(queries + h * ATTENTION_HEAD, HEADS_AT_ONCE, visible, softmax + h);
      }
      for (; h < group; h++) attend_block(queries + h * ATTENTION_HEAD, 1, visible, softmax + h);
    }
  }
}

static void attention_merge(const void* params, const Task* task) {
  const AttentionParams* p = params;
  const size_t row = task->y, group = p->heads / p->kvHeads;
  const RowRecord record = p->rowRecords[row];
  if (record.slot < 0) return;
  const size_t splits = smaller(p->splits, (size_t)record.index / KV_BLOCK + 1);
  for (size_t head = task->x * group; head < (task->x + 1) * group; head++) {
    float best = -INFINITY, total = 0;
    for (size_t split = 0; split < splits; split++) best = fmaxf(best, softmax_of(p, row, split, head)->best);
    Floats sums[ATTENTION_HEAD / LANES] = {0};
    for (size_t split = 0; split < splits; split++) {
      const Softmax* part = softmax_of(p, row, split, head);
      const float weight = expf(part->best - best);
      total += weight * part->total;
      for (size_t i = 0; i < ATTENTION_HEAD; i += LANES) sums[i / LANES] += weight * load(part->values + i);
    }
    const float* gate = mixed_part(p, row, 2 * head + 1);
    float* out = p->out + (row * p->heads + head) * ATTENTION_HEAD;
    for (size_t i = 0; i < ATTENTION_HEAD; i += LANES)
      store(out + i, sums[i / LANES] / total * sigmoid(load(gate + i)));
  }
}
