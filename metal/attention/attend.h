// The online softmax that every attention kernel runs. A threadgroup of four SIMD-groups takes one cache
// block at a time: each scores 16 keys, and each sums a quarter of the values' columns. Keys and values are
// read in place, as matrices. The cache is a ring if it has a `capacity`, and is otherwise paged.
// With a cache of codes, a SIMD-group widens 8 x 64 codes at a time into threadgroup memory, and fetches the
// next.

#pragma once

#include "kv_codes.h"

enum {
  ATTENTION_SIMDS = 4,
  KEY_TILES = KV_BLOCK / TILE / ATTENTION_SIMDS,
  // A SIMD-group has HEAD / VALUE_STEP tiles of the values' columns.
  VALUE_STEP = TILE * ATTENTION_SIMDS,
  // In the softmax a thread has four keys of one query.
  QUERY_LANES = KV_BLOCK / 4,
  // In uint4: a SIMD-group's part of Workspace.entries.
  OWN_ENTRIES = KV_BITS < 16 ? TILE * KV_GROUP / 8 : TILE * TILE / 8,
};

constant float NO_SCORE = -1e30f;
// Shares are f16, and are scaled up so that small ones stay clear of its subnormals.
constant float LARGEST_SHARE = 16384.0f;

// log2(e) / sqrt(head): scores are kept as exponents of two.
INLINE float score_scale(uint head) {
  if (head == 64) return 0.18033688011112042f;
  if (head == 72) return 0.17002324f;
  return head == 128 ? 0.12751743082459868f : 0.09016844005556021f;
}

// In halves: a KV head's keys, or its values, of one block.
INLINE uint block_halves(uint head) {
  return KV_BITS < 16 ? uint(KV_SCALES + KV_BLOCK * KV_GROUPS) : KV_BLOCK * head;
}

INLINE bool in_ring(uint head, constant AttentionScalars& p) { return head == WINDOW_HEAD && p.capacity > 0; }

template <uint HEAD>
INLINE ulong page_offset(constant AttentionScalars& p, int page, uint kv_head) {
  return ulong(2 * uint(page) * p.kvHeads + kv_head) * ulong(block_halves(HEAD));
}

// In halves: the keys of cache indices from KV_BLOCK * block on, for one KV head.
template <uint HEAD>
INLINE ulong keys_offset(device const int* table, constant AttentionScalars& p, uint slot, uint block,
                         uint kv_head) {
  if (in_ring(HEAD, p)) {
    return ulong((2 * slot * p.kvHeads + kv_head) * p.capacity + block * KV_BLOCK % p.capacity) * ulong(HEAD);
  }
  return page_offset<HEAD>(p, table[slot * p.blocksPerSlot + block], kv_head);
}

// In halves: from a key to its value.
template <uint HEAD>
INLINE uint values_offset(constant AttentionScalars& p) {
  return p.kvHeads * (in_ring(HEAD, p) ? p.capacity * HEAD : block_halves(HEAD));
}

// A threadgroup's memory, for each tile of eight queries.
struct Workspace {
  // [head size][8], transposed so that keys can be read as they lie.
  threadgroup half* queries;
  // [8][KV_BLOCK] each.
  threadgroup float4* scores;
  threadgroup half4* shares;
  // [8][8], diagonal: a matrix's rows are scaled by multiplying with it.
  threadgroup float* factors;
  // [ATTENTION_SIMDS][OWN_ENTRIES], whatever the number of tiles: values at the edge of what is visible, or
  // with codes every key and value.
  threadgroup uint4* entries;
};

// Which queries a threadgroup has, and which cache entries they attend to.
struct Span {
  uint slot;
  uint kv_head;
  uint first_block;
  uint block_stride;
  // The first row sees cache indices from `oldest` up to `first_index`, each later row one more, and none
  // sees past `last_index`.
  uint oldest;
  uint first_index;
  uint last_index;
  // Queries are counted through `heads` heads of each row in turn, and the first `skipped` are another's.
  uint heads;
  uint skipped;
};

// A query's row and head, counted from the span's first.
INLINE uint2 place_of(Span span, uint query) {
  return uint2((span.skipped + query) / span.heads, (span.skipped + query) % span.heads);
}

// Where part `part` of a row begins, counting in heads.
template <typename Scalars>
INLINE uint qkv_offset(constant Scalars& p, uint row, uint part) {
  return (row * ((1 + p.gated) * p.heads + 2 * p.kvHeads) + part) * p.headDim;
}

template <typename Scalars>
INLINE uint partial_offset(constant Scalars& p, uint row, uint head, uint split) {
  return ((row * p.heads + head) * p.splits + split) * (p.headDim + PARTIAL_EXTRA);
}

// A threadgroup's share of a pass, when the heads of a sequence's rows are packed together.
struct Packing {
  Span span;
  // The span's row, head and split.
  uint3 first;
  // Queries, or 0 if there is nothing to do.
  uint count;
};

// The grid is [queries of a KV head / most, kvHeads * segments, splits]. Attention is causal.
INLINE Packing packing_of(device const SegmentRecord* segments, constant AttentionScalars& p, uint3 group,
                          uint most) {
  device const SegmentRecord* segment = segments + group.y / p.kvHeads;
  // A row before cache index 0 is padding.
  int padding = min(max(-segment->start, 0), segment->rows);
  uint sharing = p.heads / p.kvHeads;
  uint total = uint(segment->rows - padding) * sharing;
  uint skipped = group.x * most;
  uint count = min(max(total, skipped) - skipped, most);
  uint first_index = uint(segment->start + padding);
  uint last_index = first_index + (skipped + count - 1) / sharing;
  uint kv_head = group.y % p.kvHeads;
  Span span = {uint(segment->slot), kv_head,    group.z, p.splits, 0u,
               first_index,         last_index, sharing, skipped};
  Packing packing = {span, uint3(uint(segment->firstRow + padding), kv_head * sharing, group.z),
                     group.z * KV_BLOCK > last_index ? 0u : count};
  return packing;
}

// What a query needs only once for a block, or at the end. It waits in threadgroup memory.
struct Query {
  // In `queries`, counting through the heads of all rows.
  uint head;
  // The last keys of the span, which only later rows see.
  int unseen;
  // In `partials`, or SPARE.
  uint partial;
};

constant uint SPARE = ~0u;

// Spare queries repeat the last.
INLINE void set_query(threadgroup Query* own, constant AttentionScalars& p, Packing packing, uint query) {
  uint2 place = place_of(packing.span, min(query, packing.count - 1));
  uint head = (packing.first.x + place.x) * p.heads + packing.first.y + place.y;
  own->head = head;
  own->unseen = int(packing.span.last_index - packing.span.first_index - place.x);
  own->partial = query < packing.count ? partial_offset(p, 0, head, packing.first.z) : SPARE;
}

// Rows are `stride` apart. Queries past `count` are zero: a NaN among them would reach the others through
// `factors`.
template <uint HEAD, uint TILES>
INLINE void stage_queries(Workspace work, Span span, device const half* first, uint stride, uint count,
                          uint worker) {
  UNROLL for (uint t = 0; t < TILES; t++) {
    uint query = t * TILE + worker % TILE;
    uint2 place = place_of(span, min(query, count - 1));
    device const half* own = first + (place.x * stride + place.y * HEAD + worker / TILE);
    UNROLL for (uint i = 0; i < TILE * HEAD; i += ATTENTION_SIMDS * LANES) {
      half value = own[i / TILE];
      (work.queries + worker)[t * TILE * HEAD + i] = query < count ? value : half(0.0f);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <uint HEAD, uint TILES>
INLINE void add_keys(Workspace work, thread simdgroup_float8x8* scores, device const half* keys,
                     uint first_key, uint head) {
  keys += first_key * HEAD;
  // One cache line of each key at a time.
  for (uint line = 0; line < head; line += 64, keys += 64, work.queries += 64 * TILE) {
    UNROLL for (uint column = 0; column < 64; column += TILE) {
      simdgroup_half8x8 q[TILES];
      UNROLL for (uint t = 0; t < TILES; t++)
          simdgroup_load(q[t], work.queries + (t * HEAD + column) * TILE, TILE);
      UNROLL for (uint n = 0; n < KEY_TILES; n++) {
        simdgroup_half8x8 k;
        simdgroup_load(k, keys + column + TILE * n * HEAD, HEAD);
        UNROLL for (uint t = 0; t < TILES; t++) {
          simdgroup_multiply_accumulate(scores[t * KEY_TILES + n], k, q[t], scores[t * KEY_TILES + n]);
        }
      }
    }
  }
}

template <uint TILES>
INLINE void add_coded_keys(Workspace work, thread simdgroup_float8x8* scores, device const half* keys,
                           uint first_key, uint head, uint simd_index, uint lane) {
  threadgroup uint4* stage = work.entries + simd_index * OWN_ENTRIES;
  Coded next = fetch_codes(keys, first_key, 0, lane);
  for (uint kv_group = 0; kv_group < head / KV_GROUP; kv_group++, work.queries += KV_GROUP * TILE) {
    UNROLL for (uint n = 0; n < KEY_TILES; n++) {
      stage_codes(stage, next, lane);
      uint next_group = kv_group + (n + 1) / KEY_TILES;
      if (next_group < KV_GROUPS)
        next = fetch_codes(keys, first_key + (n + 1) % KEY_TILES * TILE, next_group, lane);
      UNROLL for (uint within = 0; within < KV_GROUP; within += TILE) {
        simdgroup_half8x8 k;
        simdgroup_load(k, (threadgroup const half*)stage + within, KV_GROUP);
        UNROLL for (uint t = 0; t < TILES; t++) {
          simdgroup_half8x8 q;
          simdgroup_load(q, work.queries + (t * PAGED_HEAD + within) * TILE, TILE);
          simdgroup_multiply_accumulate(scores[t * KEY_TILES + n], k, q, scores[t * KEY_TILES + n]);
        }
      }
    }
  }
}

// `head` is HEAD, but unknown when compiling: the loops over it would spill if they were unrolled.
template <uint HEAD, uint TILES>
INLINE void score_block(Workspace work, device const half* keys, uint head, uint simd_index, uint lane) {
  uint first_key = simd_index * KEY_TILES * TILE;
  simdgroup_float8x8 scores[TILES * KEY_TILES];
  UNROLL for (uint i = 0; i < TILES * KEY_TILES; i++) scores[i] = zero_tile();
  if (KV_BITS < 16) {
    add_coded_keys<TILES>(work, scores, keys, first_key, head, simd_index, lane);
  } else {
    add_keys<HEAD, TILES>(work, scores, keys, first_key, head);
  }
  UNROLL for (uint i = 0; i < TILES * KEY_TILES; i++) {
    uint at = i / KEY_TILES * TILE * KV_BLOCK + i % KEY_TILES * TILE;
    simdgroup_store(scores[i], (threadgroup float*)work.scores + first_key + at, KV_BLOCK, ulong2(0, 0),
                    true);
  }
}

// In each tile, QUERY_LANES workers have a query.
INLINE void set_factor(Workspace work, uint tile, uint worker, float factor) {
  uint query = worker / QUERY_LANES;
  uint column = worker % QUERY_LANES;
  threadgroup float* own = work.factors + (query * TILE + column);
  if (column < TILE) own[tile * TILE * TILE] = column == query ? factor : 0.0f;
}

// Four scores as exponents, of which a query sees `begin` up to `end`. The others get a share of exactly
// zero.
INLINE float4 masked(float4 scores, float scale, int begin, int end) {
  scores *= scale;
  UNROLL for (int i = 0; i < 4; i++) scores[i] = i >= begin && i < end ? scores[i] : 2.0f * NO_SCORE;
  return scores;
}

INLINE float best_of(float4 scores, float best) {
  return max(max(max(scores.x, scores.y), max(scores.z, scores.w)), best);
}

INLINE half4 shares_of(float4 scores, float best) {
  UNROLL for (int i = 0; i < 4; i++) scores[i] = fast::exp2(scores[i] - best) * LARGEST_SHARE;
  return half4(scores);
}

INLINE float add_shares(float total, float factor, half4 shares) {
  return add_dot(total * factor, float4(shares), float4(1.0f));
}

// What a query's sums are scaled by when its best score moves.
INLINE float factor_of(float before, float best) {
  return best == before ? 1.0f : fast::exp2(max(before - best, -120.0f));
}

// Turns a thread's four scores into shares. The query sees the block's keys from `begin` up to `end`.
// `running` is the query's best score, and this thread's part of its total.
INLINE float2 share_scores(Workspace work, uint tile, uint worker, float scale, int begin, int end,
                           float2 running) {
  begin -= int(4 * (worker % QUERY_LANES));
  end -= int(4 * (worker % QUERY_LANES));
  float4 scores = masked((work.scores + worker)[tile * TILE * QUERY_LANES], scale, begin, end);
  float best = best_of(scores, running.x);
  UNROLL for (uint stage = 0; stage < 4; stage++) {
    best = max(best, simd_shuffle_xor(best, ushort(1u << stage)));
  }
  half4 shares = shares_of(scores, best);
  float factor = factor_of(running.x, best);
  (work.shares + worker)[tile * TILE * QUERY_LANES] = shares;
  set_factor(work, tile, worker, factor);
  return float2(best, add_shares(running.y, factor, shares));
}

// Multiplies COUNT tiles by a diagonal one. After a few blocks a best score seldom moves, and this is
// skipped.
template <uint COUNT>
INLINE void scale_tiles(thread simdgroup_float8x8* sums, threadgroup const float* diagonal, uint lane) {
  if (simd_max(diagonal[lane % TILE * (TILE + 1)] == 1.0f ? 0u : 1u) == 0) return;
  simdgroup_float8x8 factors;
  simdgroup_load(factors, diagonal, TILE);
  UNROLL for (uint n = 0; n < COUNT; n++) simdgroup_multiply(sums[n], factors, sums[n]);
}

template <uint HEAD, uint TILES>
INLINE void scale_rows(Workspace work, thread simdgroup_float8x8* sums, uint lane) {
  UNROLL for (uint t = 0; t < TILES; t++) {
    scale_tiles<HEAD / VALUE_STEP>(sums + t * (HEAD / VALUE_STEP), work.factors + t * TILE * TILE, lane);
  }
}

// Of the values' columns that a SIMD-group sums.
template <uint HEAD>
INLINE uint first_column(uint simd_index) {
  return simd_index * (HEAD / ATTENTION_SIMDS);
}

// Adds the values of the eight keys from `key`. Outside `begin` up to `end` the cache may hold anything, and
// a share of zero does not cancel a NaN. So a tile at an EDGE is read through threadgroup memory, with zeros.
// With codes the values are already there.
template <uint HEAD, uint TILES, bool EDGE>
INLINE void add_values(Workspace work, thread simdgroup_float8x8* sums, device const half* values, uint key,
                       uint begin, uint end, uint simd_index, uint lane) {
  threadgroup uint4* stage = work.entries + simd_index * OWN_ENTRIES;
  simdgroup_half8x8 shares[TILES];
  UNROLL for (uint t = 0; t < TILES; t++) {
    simdgroup_load(shares[t], (threadgroup const half*)work.shares + key + t * TILE * KV_BLOCK, KV_BLOCK);
  }
  UNROLL for (uint n = 0; n < HEAD / VALUE_STEP; n++) {
    simdgroup_half8x8 v;
    if (KV_BITS < 16) {
      simdgroup_load(v, (threadgroup const half*)stage + first_column<HEAD>(simd_index) % KV_GROUP + TILE * n,
                     KV_GROUP);
    } else if (EDGE) {
      uint own = key + lane / 4;
      uint pair = ((device const uint*)values + (own * HEAD / 2 + lane % 4))[TILE / 2 * n];
      ((threadgroup uint*)stage)[lane] = own >= begin && own < end ? pair : 0u;
      simdgroup_barrier(mem_flags::mem_threadgroup);
      simdgroup_load(v, (threadgroup const half*)stage, TILE);
      simdgroup_barrier(mem_flags::mem_threadgroup);
    } else {
      simdgroup_load(v, values + key * HEAD + TILE * n, HEAD);
    }
    UNROLL for (uint t = 0; t < TILES; t++) {
      uint at = t * (HEAD / VALUE_STEP) + n;
      simdgroup_multiply_accumulate(sums[at], shares[t], v, sums[at]);
    }
  }
}

// A SIMD-group's columns lie in one group of each value.
template <uint HEAD, uint TILES>
INLINE void add_coded_values(Workspace work, thread simdgroup_float8x8* sums, device const half* values,
                             uint end, uint simd_index, uint lane) {
  uint kv_group = first_column<HEAD>(simd_index) / KV_GROUP;
  Coded part = fetch_codes(values, 0, kv_group, lane);
  for (uint key = 0; key < end; key += TILE) {
    if (key + lane / 4 >= end) part.scale = half(0.0f);
    stage_codes(work.entries + simd_index * OWN_ENTRIES, part, lane);
    if (key + TILE < end) part = fetch_codes(values, key + TILE, kv_group, lane);
    add_values<HEAD, TILES, false>(work, sums, values, key, 0, end, simd_index, lane);
  }
}

// Leaves the SIMD-group's columns of the weighted values in `sums`, and in `running` the best score and the
// total of query `worker / QUERY_LANES` of each tile.
template <uint HEAD, uint TILES>
INLINE void attend(Workspace work, Span span, device const ushort* pool, device const int* table,
                   constant AttentionScalars& p, thread simdgroup_float8x8* sums, thread float2* running,
                   uint simd_index, uint lane) {
  UNROLL for (uint i = 0; i < TILES * HEAD / VALUE_STEP; i++) sums[i] = zero_tile();
  UNROLL for (uint t = 0; t < TILES; t++) running[t] = float2(float(NO_SCORE), 0.0f);
  for (uint block = span.first_block; block * KV_BLOCK <= span.last_index; block += span.block_stride) {
    uint base = block * KV_BLOCK;
    uint begin = max(span.oldest, base) - base;
    uint end = min(span.last_index + 1 - base, uint(KV_BLOCK));
    device const half* keys =
        (device const half*)pool + keys_offset<HEAD>(table, p, span.slot, block, span.kv_head);
    score_block<HEAD, TILES>(work, keys, p.headDim, simd_index, lane);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint t = 0; t < TILES; t++) {
      uint worker = simd_index * LANES + lane;
      uint index = min(span.first_index + place_of(span, t * TILE + worker / QUERY_LANES).x, span.last_index);
      running[t] = share_scores(work, t, worker, score_scale(HEAD), int(begin), int(index + 1) - int(base),
                                running[t]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    scale_rows<HEAD, TILES>(work, sums, lane);
    if (KV_BITS < 16) {
      add_coded_values<HEAD, TILES>(work, sums, keys + values_offset<HEAD>(p), end, simd_index, lane);
      continue;
    }
    device const half* values = keys + values_offset<HEAD>(p) + first_column<HEAD>(simd_index);
    for (uint key = begin / TILE * TILE; key < end; key += TILE) {
      if (key >= begin && key + TILE <= end) {
        add_values<HEAD, TILES, false>(work, sums, values, key, begin, end, simd_index, lane);
      } else {
        add_values<HEAD, TILES, true>(work, sums, values, key, begin, end, simd_index, lane);
      }
    }
  }
  UNROLL for (uint t = 0; t < TILES; t++) {
    float total = running[t].y;
    UNROLL for (uint stage = 0; stage < 4; stage++) total += simd_shuffle_xor(total, ushort(1u << stage));
    running[t] = float2(running[t].x, total);
  }
}
