// attention_prepare, attention_attend, attention_merge: gated causal attention over a paged cache, F16 or
// 8-bit. window_prepare, window_attend, window_merge: the same steps over a sliding window in a ring, with no
// gate.
//
// Shapes  See AttentionOp in src/graph/ops.ts, and WindowAttentionOp in src/graph/draft-ops.ts.
// Layout  queries is F32 [rows, heads, head size]. partials is [rows, splits, heads] of Softmax.
// Work    prepare  KV head x of row y: norms and turns its queries and key, and stores the key and value.
//         attend   Rows are divided along x, for KV head y. Split z takes every `splits`-th block that the
//                  row sees, so what it sums depends on no other row. Query heads share each load.
//         merge    The heads of KV head x, in row y: joins the splits in order, and applies the gate.
// Bound   Multiplies: twice the head size, for each head and visible token.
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

// Every function takes its kind as a constant, so that the size of a head is one too.
typedef enum { PAGED, PAGED_BYTES, WINDOWED } Kind;

INLINE size_t head_size(Kind kind) { return kind != WINDOWED ? ATTENTION_HEAD : WINDOW_HEAD; }

enum { KV_GROUPS = ATTENTION_HEAD / KV_GROUP, LARGEST_CODE = 127, LARGEST_HALF = 65504 };

typedef struct {
  int8_t codes[KV_BLOCK][ATTENTION_HEAD];
  uint16_t scales[KV_BLOCK][KV_GROUPS];
} ByteTile;
_Static_assert(sizeof(ByteTile) == KV8_TILE_BYTES, "The engine sizes the pool.");

// The entries for the cache indices from `block` * KV_BLOCK.
INLINE void* cache_block(const AttentionParams* p, Kind kind, int32_t slot, size_t block, size_t side,
                         size_t kv_head) {
  if (kind == WINDOWED) {
    const size_t ring = (2 * (size_t)slot + side) * p->kvHeads + kv_head;
    return p->pool + (ring * p->capacity + block * KV_BLOCK % p->capacity) * WINDOW_HEAD;
  }
  const size_t pooled = (size_t)p->blockTable[(size_t)slot * p->blocksPerSlot + block];
  const size_t tile = (2 * pooled + side) * p->kvHeads + kv_head;
  if (kind == PAGED_BYTES) return (ByteTile*)p->pool + tile;
  return p->pool + tile * KV_BLOCK * ATTENTION_HEAD;
}

// The cache indices that a row attends to.
INLINE Range seen_by(const AttentionParams* p, Kind kind, RowRecord row) {
  const size_t next = (size_t)row.index + 1;
  if (kind != WINDOWED) return (Range){0, next};
  const SegmentRecord* segment = p->segments + row.segment;
  return (Range){next - smaller(next, p->window), (size_t)segment->start + (size_t)segment->rows};
}

// Parts of `qkv` for each query head: with a gate there are two.
INLINE size_t query_parts(Kind kind) { return kind != WINDOWED ? 2 : 1; }

INLINE const float* qkv_part(const AttentionParams* p, Kind kind, size_t row, size_t part) {
  return p->qkv + (row * (query_parts(kind) * p->heads + 2 * p->kvHeads) + part) * head_size(kind);
}

typedef struct {
  float cos[ATTENTION_HEAD / 2], sin[ATTENTION_HEAD / 2];
} Turns;

INLINE void norm_and_turn(const AttentionParams* p, Kind kind, const float* x, const float* gain,
                          const Turns* turns, float* restrict out) {
  rms_norm(x, gain, head_size(kind), p->epsilon, out);
  for (size_t i = 0, pairs = p->ropePairs; i < pairs; i++) {
    const float a = out[i], b = out[i + pairs];
    out[i] = a * turns->cos[i] - b * turns->sin[i];
    out[i + pairs] = b * turns->cos[i] + a * turns->sin[i];
  }
}

static void store_bytes(const float* x, int8_t* restrict codes, uint16_t* restrict scales) {
  for (size_t group = 0; group < KV_GROUPS; group++, x += KV_GROUP, codes += KV_GROUP) {
    const float wanted = largest_magnitude(x, KV_GROUP) / LARGEST_CODE;
    const uint16_t half[LANES] = {to_half(wanted > LARGEST_HALF ? LARGEST_HALF : wanted)};
    const float scale = load_halves(half)[0];
    scales[group] = half[0];
    for (size_t i = 0; i < KV_GROUP; i++) {
      const float ratio = scale > 0 ? x[i] / scale : 0;
      const float clamped = ratio > LARGEST_CODE    ? LARGEST_CODE
                            : ratio < -LARGEST_CODE ? -LARGEST_CODE
                                                    : ratio;
      codes[i] = (int8_t)(clamped + ROUNDER - ROUNDER);
    }
  }
}

INLINE void prepare(const AttentionParams* p, const Task* task, Kind kind) {
  const size_t size = head_size(kind);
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
    float* query = (float*)p->queries + (row * p->heads + head) * size;
    norm_and_turn(p, kind, qkv_part(p, kind, row, query_parts(kind) * head), p->queryGain, &turns, query);
  }

  // A later row of the segment has the same entry of the ring.
  if (kind == WINDOWED && (size_t)record.index + p->capacity < seen_by(p, kind, record).end) return;
  const size_t key_part = query_parts(kind) * p->heads + kv_head;
  float key[ATTENTION_HEAD];
  norm_and_turn(p, kind, qkv_part(p, kind, row, key_part), p->keyGain, &turns, key);
  const float* entries[] = {[KEYS] = key, [VALUES] = qkv_part(p, kind, row, key_part + p->kvHeads)};
  const size_t index = (size_t)record.index;
  for (size_t side = KEYS; side <= VALUES; side++) {
    void* block = cache_block(p, kind, record.slot, index / KV_BLOCK, side, kv_head);
    const size_t t = index % KV_BLOCK;
    if (kind == PAGED_BYTES) {
      store_bytes(entries[side], ((ByteTile*)block)->codes[t], ((ByteTile*)block)->scales[t]);
    } else {
      for (size_t i = 0; i < size; i++) ((uint16_t*)block)[t * size + i] = to_half(entries[side][i]);
    }
  }
}

// One block of one KV head. The entries outside `begin` to `end` may hold anything.
typedef struct {
  const void* sides[2];
  size_t begin, end;
  // Of PAGED_BYTES, as F32.
  float scales[2][KV_BLOCK * KV_GROUPS];
} Visible;

INLINE void widen_scales(Visible* block) {
  for (size_t side = KEYS; side <= VALUES; side++) {
    const uint16_t* halves = (const uint16_t*)((const ByteTile*)block->sides[side])->scales;
    for (size_t i = 0; i < KV_BLOCK * KV_GROUPS; i += LANES)
      store(block->scales[side] + i, load_halves(halves + i));
  }
}

// Entry t of one side, from value i on.
INLINE Floats load_entry(const Visible* block, Kind kind, size_t side, size_t t, size_t i) {
  const size_t at = t * head_size(kind) + i;
  if (kind != PAGED_BYTES) return load_halves((const uint16_t*)block->sides[side] + at);
  return load_bytes((const int8_t*)block->sides[side] + at) *
         block->scales[side][t * KV_GROUPS + i / KV_GROUP];
}

INLINE void score_keys(const float* queries, int heads, Kind kind, const Visible* block,
                       float scores[][KV_BLOCK]) {
  const size_t size = head_size(kind), bytes = kind == PAGED_BYTES ? 1 : 2;
  for (size_t first = block->begin / TILE_WIDTH * TILE_WIDTH; first < block->end; first += TILE_WIDTH) {
    Floats sums[HEADS_AT_ONCE][TILE_WIDTH] = {0};
    for (size_t i = 0; i < size; i += LANES) {
      // The values are read next, and in an order that hardware does not foresee.
      const size_t at = (first * size + i * TILE_WIDTH) * bytes;
      prefetch(block->sides[VALUES], at, TILE_WIDTH * LANES * bytes);
      prefetch(block->sides[KEYS], at + TILE_WIDTH * size * bytes, TILE_WIDTH * LANES * bytes);
      UNROLL for (int t = 0; t < TILE_WIDTH; t++) {
        const Floats key = load_entry(block, kind, KEYS, first + t, i);
        UNROLL for (int h = 0; h < heads; h++) {
          sums[h][t] = mul_add(load(queries + h * size + i), key, sums[h][t]);
        }
      }
    }
    UNROLL for (int h = 0; h < heads; h++) {
      UNROLL for (int t = 0; t < TILE_WIDTH; t++) {
        scores[h][first + t] = sum_lanes(sums[h][t]) * (1 / sqrtf((float)size));
      }
    }
  }
}

// Turns scores into weights, and returns the factor by which the earlier sums shrink.
static float weigh_scores(float scores[KV_BLOCK], const Visible* block, Softmax* softmax) {
  for (size_t t = 0; t < block->begin; t++) scores[t] = -INFINITY;
  for (size_t t = block->end; t < KV_BLOCK; t++) scores[t] = -INFINITY;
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

INLINE void attend_block(const float* queries, int heads, Kind kind, const Visible* block, Softmax* softmax) {
  const size_t size = head_size(kind);
  float weights[HEADS_AT_ONCE][KV_BLOCK], shrink[HEADS_AT_ONCE];
  score_keys(queries, heads, kind, block, weights);
  for (int h = 0; h < heads; h++) shrink[h] = weigh_scores(weights[h], block, softmax + h);

  for (size_t first = 0; first < size; first += TILE_WIDTH * LANES) {
    Floats sums[HEADS_AT_ONCE][TILE_WIDTH];
    UNROLL for (int h = 0; h < heads; h++) {
      UNROLL for (int i = 0; i < TILE_WIDTH; i++) sums[h][i] =
          load(softmax[h].values + first + i * LANES) * shrink[h];
    }
    for (size_t t = block->begin; t < block->end; t++) {
      UNROLL for (int i = 0; i < TILE_WIDTH; i++) {
        const Floats value = load_entry(block, kind, VALUES, t, first + i * LANES);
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

INLINE void attend(const AttentionParams* p, const Task* task, Kind kind) {
  const size_t size = head_size(kind);
  const size_t kv_head = task->y, split = task->z, group = p->heads / p->kvHeads;
  const Range rows = share_of(task, p->rows);
  bool more = true;
  for (size_t nth = split; more; nth += p->splits) {
    more = false;
    for (size_t row = rows.begin; row < rows.end; row++) {
      const RowRecord record = p->rowRecords[row];
      if (record.slot < 0) continue;
      const Range seen = seen_by(p, kind, record);
      const size_t block = seen.begin / KV_BLOCK + nth;
      if (seen.end <= block * KV_BLOCK) continue;
      more = true;
      Visible visible;
      for (size_t side = KEYS; side <= VALUES; side++) {
        visible.sides[side] = cache_block(p, kind, record.slot, block, side, kv_head);
      }
      visible.begin = nth == 0 ? seen.begin % KV_BLOCK : 0;
      visible.end = smaller(KV_BLOCK, seen.end - block * KV_BLOCK);
      if (kind == PAGED_BYTES) widen_scales(&visible);
      const float* queries = (const float*)p->queries + (row * p->heads + kv_head * group) * size;
      Softmax* softmax = softmax_of(p, row, split, kv_head * group);
      if (nth == split) {
        for (size_t h = 0; h < group; h++) softmax[h] = (Softmax){.best = -INFINITY};
      }
      // The target has six heads to a group, and DFlash four.
      const int together = kind != WINDOWED ? HEADS_AT_ONCE : 2;
      size_t h = 0;
      for (; h + together <= group; h += together) {
        attend_block(queries + h * size, together, kind, &visible, softmax + h);
      }
      for (; h < group; h++) attend_block(queries + h * size, 1, kind, &visible, softmax + h);
    }
  }
}

INLINE void merge(const AttentionParams* p, const Task* task, Kind kind) {
  const size_t size = head_size(kind);
  const size_t row = task->y, group = p->heads / p->kvHeads;
  const RowRecord record = p->rowRecords[row];
  if (record.slot < 0) return;
  const Range seen = seen_by(p, kind, record);
  const size_t splits = smaller(p->splits, (seen.end - 1) / KV_BLOCK - seen.begin / KV_BLOCK + 1);
  for (size_t head = task->x * group; head < (task->x + 1) * group; head++) {
    float best = -INFINITY, total = 0;
    for (size_t split = 0; split < splits; split++) best = fmaxf(best, softmax_of(p, row, split, head)->best);
    Floats sums[ATTENTION_HEAD / LANES] = {0};
    for (size_t split = 0; split < splits; split++) {
      const Softmax* part = softmax_of(p, row, split, head);
      const float weight = expf(part->best - best);
      total += weight * part->total;
      for (size_t i = 0; i < size; i += LANES) sums[i / LANES] += weight * load(part->values + i);
    }
    float* out = p->out + (row * p->heads + head) * size;
    for (size_t i = 0; i < size; i += LANES) {
      const Floats gate =
          kind != WINDOWED ? sigmoid(load(qkv_part(p, kind, row, 2 * head + 1) + i)) : splat(1);
      store(out + i, sums[i / LANES] / total * gate);
    }
  }
}

static void attention_prepare(const void* params, const Task* task) {
  const AttentionParams* p = params;
  p->kvBits == 8 ? prepare(p, task, PAGED_BYTES) : prepare(p, task, PAGED);
}

static void attention_attend(const void* params, const Task* task) {
  const AttentionParams* p = params;
  p->kvBits == 8 ? attend(p, task, PAGED_BYTES) : attend(p, task, PAGED);
}

static void attention_merge(const void* params, const Task* task) { merge(params, task, PAGED); }

static void window_prepare(const void* params, const Task* task) { prepare(params, task, WINDOWED); }
static void window_attend(const void* params, const Task* task) { attend(params, task, WINDOWED); }
static void window_merge(const void* params, const Task* task) { merge(params, task, WINDOWED); }
