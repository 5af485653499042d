// attention: causal grouped-query attention at head size 256 over a paged f16 cache, with an online softmax.
//
// Shapes  As AttentionOp gives them. queries [rows, heads, 256] f16.
//         partials [rows, heads, splits, PARTIAL_WIDTH] f32.
// Work    attention_prepare norms and turns a head on each SIMD-group, and stores keys and values.
//         A threadgroup of four SIMD-groups then takes one cache block at a time: each scores 16 keys, and
//         each sums 64 columns of the values. Keys and values are read in place, as matrices.
//         attention_prefill gives it 16 rows of one head, and every block.
//         attention_split gives it the heads of one row that share a KV head, and the blocks whose number is
//         its split modulo `splits`; attention_merge joins the splits in order. So a decoded row's
//         arithmetic depends on its position alone.
// Bound   Decoding: bandwidth, 1 KB for each cached token and KV head, against 4,096 multiply-adds.
//         Prefill: arithmetic, 512 multiply-adds for each query and key, and 32 more to rescale.
// Oracle  The reference attention.

#include "common.h"

enum {
  ATTENTION_SIMDS = 4,
  KEY_TILES = KV_BLOCK / TILE / ATTENTION_SIMDS,
  VALUE_TILES = ATTENTION_HEAD / TILE / ATTENTION_SIMDS,
  // In the softmax a thread has four keys of one query.
  QUERY_LANES = KV_BLOCK / 4,
};

// log2(e) / sqrt(256): scores are kept as exponents of two.
constant float SCORE_SCALE = 0.09016844005556021f;
constant float NO_SCORE = -1e30f;
// Shares are f16, and are scaled up so that small ones stay clear of its subnormals.
constant float LARGEST_SHARE = 16384.0f;

// In halves: a block's keys for one KV head. Its values are `kvHeads` heads further on.
INLINE ulong keys_offset(device const int* table, constant AttentionScalars& p, uint block, uint kv_head) {
  return ulong(2 * uint(table[block]) * p.kvHeads + kv_head) * ulong(KV_BLOCK * ATTENTION_HEAD);
}

INLINE uint mixed_offset(constant AttentionScalars& p, uint row, uint part) {
  return (row * 2 * (p.heads + p.kvHeads) + part) * ATTENTION_HEAD;
}

INLINE void norm_and_turn(device half* to, device const float* from, device const float* gain,
                          device const float* frequencies, device const int* axes,
                          device const RowRecord* record, constant AttentionScalars& p, uint lane) {
  float4 low = load4(from + 8 * lane);
  float4 high = load4(from + 8 * lane + 4);
  float scale =
      inverse_rms(simd_sum(add_dot(add_dot(0.0f, low, low), high, high)), ATTENTION_HEAD, p.epsilon);
  for (uint i = lane; i < p.ropePairs; i += LANES) {
    int position = axes[i] == 0 ? record->timeAt : axes[i] == 1 ? record->heightAt : record->widthAt;
    float angle = float(position) * frequencies[i];
    float cosine = precise::cos(angle);
    float sine = precise::sin(angle);
    float a = from[i] * gain[i] * scale;
    float b = from[i + p.ropePairs] * gain[i + p.ropePairs] * scale;
    to[i] = half(a * cosine - b * sine);
    to[i + p.ropePairs] = half(b * cosine + a * sine);
  }
  for (uint i = 2 * p.ropePairs + lane; i < ATTENTION_HEAD; i += LANES)
    to[i] = half(from[i] * gain[i] * scale);
}

// The grid is [heads + kvHeads, rows], with one SIMD-group to a threadgroup.
kernel void attention_prepare(ATTENTION_ARGUMENTS, POSITION) {
  uint row = group.y;
  device const RowRecord* record = rowRecords + row;
  if (record->slot < 0) return;
  if (group.x < p.heads) {
    device half* query = (device half*)queries + (row * p.heads + group.x) * ATTENTION_HEAD;
    norm_and_turn(query, mixed + mixed_offset(p, row, 2 * group.x), queryGain, frequencies, axes, record, p,
                  lane);
    return;
  }

  uint kv_head = group.x - p.heads;
  uint index = uint(record->index);
  device const int* table = blockTable + uint(record->slot) * p.blocksPerSlot;
  device half* key = (device half*)pool + keys_offset(table, p, index / KV_BLOCK, kv_head) +
                     index % KV_BLOCK * ATTENTION_HEAD;
  device const float* raw = mixed + mixed_offset(p, row, 2 * p.heads + kv_head);
  norm_and_turn(key, raw, keyGain, frequencies, axes, record, p, lane);

  device half4* value = (device half4*)(key + p.kvHeads * KV_BLOCK * ATTENTION_HEAD);
  raw += p.kvHeads * ATTENTION_HEAD;
  for (uint i = lane; i < ATTENTION_HEAD / 4; i += LANES) value[i] = half4(load4(raw + 4 * i));
  // Values are read a tile at a time, and a share of zero does not cancel a NaN: clear the last tile's rest.
  device const SegmentRecord* segment = segments + record->segment;
  if (record->index + 1 != segment->start + segment->rows) return;
  uint end = (TILE - index % TILE) * (ATTENTION_HEAD / 4);
  for (uint i = ATTENTION_HEAD / 4 + lane; i < end; i += LANES) value[i] = half4(half(0.0f));
}

// A threadgroup's memory, for each tile of eight queries.
struct Workspace {
  // [256][8], transposed so that keys can be read as they lie.
  threadgroup half* queries;
  // [8][KV_BLOCK] each.
  threadgroup float4* scores;
  threadgroup half4* shares;
  // [8][8], diagonal: a matrix's rows are scaled by multiplying with it.
  threadgroup float* factors;
};

// Queries past `count` are zero. A NaN among them would reach the others through `factors`.
template <uint TILES>
INLINE void stage_queries(Workspace work, device const half* first, uint stride, uint count, uint worker) {
  for (uint i = worker; i < TILES * TILE * ATTENTION_HEAD; i += ATTENTION_SIMDS * LANES) {
    uint query = i / (TILE * ATTENTION_HEAD) * TILE + i % TILE;
    work.queries[i] = query < count ? first[query * stride + i / TILE % ATTENTION_HEAD] : half(0.0f);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <uint TILES>
INLINE void score_block(Workspace work, device const half* keys, uint simd_index) {
  uint first_key = simd_index * KEY_TILES * TILE;
  simdgroup_float8x8 scores[TILES * KEY_TILES];
  UNROLL for (uint i = 0; i < TILES * KEY_TILES; i++) scores[i] = zero_tile();
  // One cache line of each key at a time.
  for (uint line = 0; line < ATTENTION_HEAD; line += 64) {
    UNROLL for (uint within = 0; within < 64; within += TILE) {
      uint column = line + within;
      simdgroup_half8x8 q[TILES];
      UNROLL for (uint t = 0; t < TILES; t++)
          simdgroup_load(q[t], work.queries + (t * ATTENTION_HEAD + column) * TILE, TILE);
      UNROLL for (uint n = 0; n < KEY_TILES; n++) {
        simdgroup_half8x8 k;
        simdgroup_load(k, keys + (first_key + TILE * n) * ATTENTION_HEAD + column, ATTENTION_HEAD);
        UNROLL for (uint t = 0; t < TILES; t++) {
          simdgroup_multiply_accumulate(scores[t * KEY_TILES + n], k, q[t], scores[t * KEY_TILES + n]);
        }
      }
    }
  }
  UNROLL for (uint i = 0; i < TILES * KEY_TILES; i++) {
    uint at = i / KEY_TILES * TILE * KV_BLOCK + first_key + i % KEY_TILES * TILE;
    simdgroup_store(scores[i], (threadgroup float*)work.scores + at, KV_BLOCK, ulong2(0, 0), true);
  }
}

// `at` counts threads over all tiles, QUERY_LANES to a query.
INLINE void set_factor(Workspace work, uint at, float factor) {
  uint query = at / QUERY_LANES;
  uint column = at % QUERY_LANES;
  if (column < TILE) work.factors[query * TILE + column] = column == query % TILE ? factor : 0.0f;
}

// Turns a thread's four scores into shares. The query sees the block's first `visible` keys. `running` is
// the query's best score, and this thread's part of its total.
INLINE float2 share_scores(Workspace work, uint at, int visible, float2 running) {
  int own = visible - int(4 * (at % QUERY_LANES));
  float4 scores = work.scores[at] * float(SCORE_SCALE);
  float best = running.x;
  UNROLL for (int i = 0; i < 4; i++) best = i < own ? max(best, scores[i]) : best;
  UNROLL for (uint stage = 0; stage < 4; stage++) {
    best = max(best, simd_shuffle_xor(best, ushort(1u << stage)));
  }

  float4 exact = float4(0.0f);
  UNROLL for (int i = 0; i < 4; i++) exact[i] = i < own ? fast::exp2(scores[i] - best) * LARGEST_SHARE : 0.0f;
  half4 shares = half4(exact);
  float factor = best == running.x ? 1.0f : fast::exp2(max(running.x - best, -120.0f));
  work.shares[at] = shares;
  set_factor(work, at, factor);
  return float2(best, add_dot(running.y * factor, float4(shares), float4(1.0f)));
}

template <uint TILES>
INLINE void scale_rows(Workspace work, thread simdgroup_float8x8* sums) {
  UNROLL for (uint t = 0; t < TILES; t++) {
    simdgroup_float8x8 factors;
    simdgroup_load(factors, work.factors + t * TILE * TILE, TILE);
    UNROLL for (uint n = 0; n < VALUE_TILES; n++) {
      simdgroup_multiply(sums[t * VALUE_TILES + n], factors, sums[t * VALUE_TILES + n]);
    }
  }
}

template <uint TILES>
INLINE void add_values(Workspace work, thread simdgroup_float8x8* sums, device const half* values,
                       uint count) {
  for (uint key = 0; key < count; key += TILE) {
    simdgroup_half8x8 shares[TILES];
    UNROLL for (uint t = 0; t < TILES; t++) {
      simdgroup_load(shares[t], (threadgroup const half*)work.shares + t * TILE * KV_BLOCK + key, KV_BLOCK);
    }
    UNROLL for (uint n = 0; n < VALUE_TILES; n++) {
      simdgroup_half8x8 v;
      simdgroup_load(v, values + key * ATTENTION_HEAD + TILE * n, ATTENTION_HEAD);
      UNROLL for (uint t = 0; t < TILES; t++) {
        simdgroup_multiply_accumulate(sums[t * VALUE_TILES + n], shares[t], v, sums[t * VALUE_TILES + n]);
      }
    }
  }
}

// Which cache entries a threadgroup attends to.
struct Span {
  device const int* table;
  uint kv_head;
  uint first_block;
  uint block_stride;
  // Query i sees cache indices up to first_index + i, and none past last_index.
  uint first_index;
  uint last_index;
};

// Leaves the SIMD-group's columns of the weighted values in `sums`, and in `running` the best score and the
// total of query `worker / QUERY_LANES` of each tile.
template <uint TILES>
INLINE void attend(Workspace work, Span span, device const ushort* pool, constant AttentionScalars& p,
                   thread simdgroup_float8x8* sums, thread float2* running, uint simd_index, uint lane) {
  UNROLL for (uint i = 0; i < TILES * VALUE_TILES; i++) sums[i] = zero_tile();
  UNROLL for (uint t = 0; t < TILES; t++) running[t] = float2(float(NO_SCORE), 0.0f);
  for (uint block = span.first_block; block * KV_BLOCK <= span.last_index; block += span.block_stride) {
    device const half* keys = (device const half*)pool + keys_offset(span.table, p, block, span.kv_head);
    score_block<TILES>(work, keys, simd_index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint t = 0; t < TILES; t++) {
      uint at = (t * ATTENTION_SIMDS + simd_index) * LANES + lane;
      uint index = min(span.first_index + at / QUERY_LANES, span.last_index);
      running[t] = share_scores(work, at, int(index + 1) - int(block * KV_BLOCK), running[t]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    scale_rows<TILES>(work, sums);
    device const half* values =
        keys + p.kvHeads * KV_BLOCK * ATTENTION_HEAD + simd_index * VALUE_TILES * TILE;
    add_values<TILES>(work, sums, values, min(span.last_index + 1 - block * KV_BLOCK, uint(KV_BLOCK)));
  }
  UNROLL for (uint t = 0; t < TILES; t++) {
    float total = running[t].y;
    UNROLL for (uint stage = 0; stage < 4; stage++) total += simd_shuffle_xor(total, ushort(1u << stage));
    running[t] = float2(running[t].x, total);
  }
}

enum { QUERY_TILES = PREFILL_QUERIES / TILE };

// The grid is [heads, rows / PREFILL_QUERIES, segments].
kernel void attention_prefill(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[PREFILL_QUERIES * ATTENTION_HEAD];
  threadgroup float4 scores[PREFILL_QUERIES * QUERY_LANES];
  threadgroup half4 shares[PREFILL_QUERIES * QUERY_LANES];
  threadgroup float factors[PREFILL_QUERIES * TILE];
  Workspace work = {staged, scores, shares, factors};

  device const SegmentRecord* segment = segments + group.z;
  uint skipped = group.y * PREFILL_QUERIES;
  if (skipped >= uint(segment->rows)) return;
  uint count = min(uint(segment->rows) - skipped, uint(PREFILL_QUERIES));
  uint first_row = uint(segment->firstRow) + skipped;
  uint first_index = uint(segment->start) + skipped;
  uint head = group.x;
  uint worker = simd_index * LANES + lane;
  device const int* table = blockTable + uint(segment->slot) * p.blocksPerSlot;
  Span span = {table, head / (p.heads / p.kvHeads), 0u, 1u, first_index, first_index + count - 1};

  device const half* first = (device const half*)queries + (first_row * p.heads + head) * ATTENTION_HEAD;
  stage_queries<QUERY_TILES>(work, first, p.heads * ATTENTION_HEAD, count, worker);
  simdgroup_float8x8 sums[QUERY_TILES * VALUE_TILES];
  float2 running[QUERY_TILES];
  attend<QUERY_TILES>(work, span, pool, p, sums, running, simd_index, lane);

  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint t = 0; t < QUERY_TILES; t++)
      set_factor(work, t * TILE * QUERY_LANES + worker, 1.0f / running[t].y);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  scale_rows<QUERY_TILES>(work, sums);
  UNROLL for (uint i = 0; i < QUERY_TILES * VALUE_TILES; i++) {
    float2 pair = tile_pair(sums[i], (threadgroup float*)work.scores + simd_index * TILE * TILE, lane);
    uint query = i / VALUE_TILES * TILE + lane / 4;
    uint column = (simd_index * VALUE_TILES + i % VALUE_TILES) * TILE + lane % 4 * 2;
    if (query < count) {
      device const float* gate = mixed + mixed_offset(p, first_row + query, 2 * head + 1) + column;
      device float* result = out + ((first_row + query) * p.heads + head) * ATTENTION_HEAD + column;
      *(device float2*)result = pair * float2(sigmoid(gate[0]), sigmoid(gate[1]));
    }
  }
}

INLINE uint partial_offset(constant AttentionScalars& p, uint row, uint head, uint split) {
  return ((row * p.heads + head) * p.splits + split) * PARTIAL_WIDTH;
}

// The grid is [rows, kvHeads * tiles of heads, splits], so rows that read the same blocks run together.
kernel void attention_split(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[TILE * ATTENTION_HEAD];
  threadgroup float4 scores[TILE * QUERY_LANES];
  threadgroup half4 shares[TILE * QUERY_LANES];
  threadgroup float factors[TILE * TILE];
  Workspace work = {staged, scores, shares, factors};

  uint row = group.x;
  uint split = group.z;
  device const RowRecord* record = rowRecords + row;
  uint index = uint(record->index);
  if (record->slot < 0 || split * KV_BLOCK > index) return;
  uint sharing = p.heads / p.kvHeads;
  uint kv_head = group.y % p.kvHeads;
  uint skipped = group.y / p.kvHeads * TILE;
  uint count = min(sharing - skipped, uint(TILE));
  uint first_head = kv_head * sharing + skipped;
  uint worker = simd_index * LANES + lane;
  Span span = {blockTable + uint(record->slot) * p.blocksPerSlot, kv_head, split, p.splits, index, index};

  device const half* first = (device const half*)queries + (row * p.heads + first_head) * ATTENTION_HEAD;
  stage_queries<1>(work, first, ATTENTION_HEAD, count, worker);
  simdgroup_float8x8 sums[VALUE_TILES];
  float2 running[1];
  attend<1>(work, span, pool, p, sums, running, simd_index, lane);

  if (worker % QUERY_LANES == 0 && worker / QUERY_LANES < count) {
    device float* partial = partials + partial_offset(p, row, first_head + worker / QUERY_LANES, split);
    *(device float2*)(partial + ATTENTION_HEAD) = running[0];
  }
  UNROLL for (uint n = 0; n < VALUE_TILES; n++) {
    float2 pair = tile_pair(sums[n], (threadgroup float*)work.scores + simd_index * TILE * TILE, lane);
    uint column = (simd_index * VALUE_TILES + n) * TILE + lane % 4 * 2;
    if (lane / 4 < count)
      *(device float2*)(partials + partial_offset(p, row, first_head + lane / 4, split) + column) = pair;
  }
}

// The grid is [heads, rows], with a thread for every four columns. There are at most LANES splits.
kernel void attention_merge(ATTENTION_ARGUMENTS, POSITION) {
  uint head = group.x;
  uint row = group.y;
  if (rowRecords[row].slot < 0) return;
  uint used = min(uint(rowRecords[row].index) / KV_BLOCK + 1, p.splits);
  device const float* partial = partials + partial_offset(p, row, head, 0);

  float2 running = float2(float(NO_SCORE), 0.0f);
  if (lane < used) running = *(device const float2*)(partial + lane * PARTIAL_WIDTH + ATTENTION_HEAD);
  float factor = fast::exp2(max(running.x - simd_max(running.x), -120.0f));
  float share = factor / simd_sum(factor * running.y);

  uint column = 4 * (simd_index * LANES + lane);
  float4 sum = float4(0.0f);
  for (uint split = 0; split < used; split++) {
    sum =
        fma(load4(partial + split * PARTIAL_WIDTH + column), float4(simd_shuffle(share, ushort(split))), sum);
  }
  float4 gate = load4(mixed + mixed_offset(p, row, 2 * head + 1) + column);
  *(device float4*)(out + (row * p.heads + head) * ATTENTION_HEAD + column) = sum * sigmoid(gate);
}
