// attention_wide: decode attention that reads each key and value once for a whole verify batch.
//
// Shapes  As attention_packed_16 has them in attention.metal, for WIDE_QUERIES queries.
// Work    Each of twelve SIMD-groups has eight queries, and all of their sums. A block passes through
//         threadgroup memory in slabs of 32 tiles: all its keys by 32 columns, and then eight values by all
//         columns. Eight SIMD-groups bring a slab, widening it if it is codes, and all multiply it. Every sum
//         runs in the order of attend.h, so a row has the bits that it would have alone.
// Bound   Arithmetic: at head size 256, 49,152 multiply-adds for each KB of cache.
// Oracle  The reference attention, and for the bits attention_alone.

#include "attend.h"

enum {
  WIDE_SIMDS = WIDE_QUERIES / TILE,
  BLOCK_TILES = KV_BLOCK / TILE,
  // A piece is a row of a tile, and a thread brings one. So a SIMD-group brings this many tiles.
  BROUGHT_TILES = LANES / TILE,
  SLAB_PIECES = BLOCK_TILES * LANES,
};

// In floats: a SIMD-group's own memory. Scores fill it for a moment. At other times it begins with queries or
// shares, and keeps the softmax's state, since sums and scores already take 80 of a thread's 128 registers.
enum {
  OWN_FLOATS = TILE * KV_BLOCK,
  DIAGONAL_AT = OWN_FLOATS / 2,
  TOTALS_AT = DIAGONAL_AT + TILE * TILE,
  BEST_AT = TOTALS_AT + 4 * LANES,
};

// `query` is the lane's first piece of `queries`. `tiles` is HEAD_TILES, but unknown when compiling.
INLINE void score_slabs(thread simdgroup_float8x8* scores, device const half* keys,
                        device const uint4* queries, uint query, threadgroup uint4* slab,
                        threadgroup float* own, uint tiles, bool busy, uint simd_index, uint lane) {
  UNROLL for (uint n = 0; n < BLOCK_TILES; n++) scores[n] = zero_tile();
  uint at = (simd_index * TILE + lane % TILE) * HEAD_TILES + lane / TILE;
  for (uint first = 0; first < tiles; first += BROUGHT_TILES) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd_index < BLOCK_TILES) slab[simd_index * LANES + lane] = halves_of(fetch_piece(keys, at + first));
    ((threadgroup uint4*)own)[lane] = queries[query + first];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (!busy) continue;
    UNROLL for (uint column = 0; column < BROUGHT_TILES; column++) {
      simdgroup_half8x8 q;
      simdgroup_load(q, (threadgroup const half*)own + column * TILE * TILE, TILE, ulong2(0, 0), true);
      UNROLL for (uint n = 0; n < BLOCK_TILES; n++) {
        simdgroup_half8x8 k;
        simdgroup_load(k, (threadgroup const half*)(slab + n * LANES + column * TILE), TILE);
        simdgroup_multiply_accumulate(scores[n], k, q, scores[n]);
      }
    }
  }
}

// Leaves shares and the diagonal of factors in `own`. A lane has 16 keys of a query, which sees those up to
// `end`, and four of the QUERY_LANES parts of its total.
INLINE void share_tiles(thread const simdgroup_float8x8* scores, threadgroup float* own, int end, uint lane) {
  float4 totals = ((threadgroup const float4*)(own + TOTALS_AT))[lane];
  float before = own[BEST_AT + lane];
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint n = 0; n < BLOCK_TILES; n++)
      simdgroup_store(scores[n], own + n * TILE, KV_BLOCK, ulong2(0, 0), true);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  end -= int(16 * (lane % 4));
  threadgroup const float4* fours = (threadgroup const float4*)own + 4 * lane;
  float best = before;
  UNROLL for (int i = 0; i < 4; i++) best =
      best_of(masked(fours[i], score_scale(PAGED_HEAD), 0, end - 4 * i), best);
  best = max(best, simd_shuffle_xor(best, ushort(1)));
  best = max(best, simd_shuffle_xor(best, ushort(2)));
  float factor = factor_of(before, best);
  // This barrier has the scores read again, and not kept in registers.
  simdgroup_barrier(mem_flags::mem_threadgroup);
  half4 shares[4];
  UNROLL for (int i = 0; i < 4; i++) shares[i] =
      shares_of(masked(fours[i], score_scale(PAGED_HEAD), 0, end - 4 * i), best);
  simdgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (uint i = 0; i < 4; i++) {
    ((threadgroup half4*)own + 4 * lane)[i] = shares[i];
    totals[i] = add_shares(totals[i], factor, shares[i]);
  }
  int column = int(lane / 4) - int(2 * (lane % 4));
  ((threadgroup float2*)(own + DIAGONAL_AT))[lane] =
      float2(column == 0 ? factor : 0.0f, column == 1 ? factor : 0.0f);
  ((threadgroup float4*)(own + TOTALS_AT))[lane] = totals;
  own[BEST_AT + lane] = best;
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

// Values from `end` on may hold anything, and a share of zero does not cancel a NaN, so they become zeros.
INLINE void add_slabs(thread simdgroup_float8x8* sums, device const half* values, threadgroup uint4* slab,
                      threadgroup const float* own, int end, bool busy, uint simd_index, uint lane) {
  uint worker = simd_index * LANES + lane;
  bool brings = worker < TILE * HEAD_TILES;
  uint at = lane % TILE * HEAD_TILES + worker / TILE;
  uint4 next = uint4(0u);
  if (brings) next = fetch_piece(values, at);
  for (threadgroup const half* tile = (threadgroup const half*)own; end > 0; end -= TILE, tile += TILE) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (brings) slab[worker] = halves_of(next) & (int(lane % TILE) < end ? ~0u : 0u);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    at += TILE * HEAD_TILES;
    if (brings && end > TILE) next = fetch_piece(values, at);
    if (!busy) continue;
    simdgroup_half8x8 shares;
    simdgroup_load(shares, tile, KV_BLOCK);
    UNROLL for (uint n = 0; n < HEAD_TILES; n++) {
      simdgroup_half8x8 v;
      simdgroup_load(v, (threadgroup const half*)(slab + n * TILE), TILE);
      simdgroup_multiply_accumulate(sums[n], shares, v, sums[n]);
    }
  }
}

kernel void attention_packed_96(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup uint4 slab[SLAB_PIECES];
  threadgroup float4 memory[WIDE_SIMDS * OWN_FLOATS / 4];
  threadgroup Query all_queries[WIDE_QUERIES];
  threadgroup uint own_starts[WIDE_SIMDS];
  Packing packing = packing_of(segments, p, group, WIDE_QUERIES);
  if (packing.count == 0) return;
  Span span = packing.span;
  threadgroup Query* own_queries = all_queries + TILE * simd_index;
  if (lane < TILE) set_query(own_queries + lane, p, packing, TILE * simd_index + lane);
  threadgroup float* own = (threadgroup float*)memory + simd_index * OWN_FLOATS;
  ((threadgroup float4*)(own + TOTALS_AT))[lane] = float4(0.0f);
  own[BEST_AT + lane] = NO_SCORE;
  if (lane == 0) own_starts[simd_index] = simd_index * OWN_FLOATS;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  // A SIMD-group without queries only helps to bring the slabs.
  bool busy = own_queries[0].partial != SPARE;

  simdgroup_float8x8 sums[HEAD_TILES];
  UNROLL for (uint n = 0; n < HEAD_TILES; n++) sums[n] = zero_tile();
  device const int* page = blockTable + (span.slot * p.blocksPerSlot + span.first_block);
  for (int end = int(span.last_index + 1 - span.first_block * KV_BLOCK); end > 0;
       end -= int(p.splits * KV_BLOCK)) {
    device const half* keys = (device const half*)pool + page_offset<PAGED_HEAD>(p, *page, span.kv_head);
    page += p.splits;
    // Read for each block, or every address in it would be worked out ahead and stay in a register.
    own = (threadgroup float*)memory + own_starts[simd_index];
    simdgroup_float8x8 scores[BLOCK_TILES];
    uint first_piece = own_queries[lane % TILE].head * HEAD_TILES + lane / TILE;
    score_slabs(scores, keys, (device const uint4*)queries, first_piece, slab, own, p.headDim / TILE, busy,
                simd_index, lane);
    share_tiles(scores, own, end - own_queries[lane / 4].unseen, lane);
    scale_tiles<HEAD_TILES>(sums, own + DIAGONAL_AT, lane);
    add_slabs(sums, keys + p.kvHeads * block_halves(PAGED_HEAD), slab, own, min(end, int(KV_BLOCK)), busy,
              simd_index, lane);
  }

  if (!busy) return;
  float4 totals = ((threadgroup const float4*)(own + TOTALS_AT))[lane];
  float total = (totals.x + totals.y) + (totals.z + totals.w);
  total += simd_shuffle_xor(total, ushort(1));
  total += simd_shuffle_xor(total, ushort(2));
  simdgroup_barrier(mem_flags::mem_threadgroup);
  uint at = own_queries[lane / 4].partial;
  if (at != SPARE && lane % 4 == 0)
    *(device float2*)(partials + at + PAGED_HEAD) = float2(own[BEST_AT + lane], total);
  UNROLL for (uint n = 0; n < HEAD_TILES; n++) {
    float2 pair = tile_pair(sums[n], own, lane);
    if (at != SPARE) ((device float2*)(partials + at) + lane % 4)[4 * n] = pair;
  }
}
