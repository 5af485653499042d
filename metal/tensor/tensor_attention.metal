// tensor_attention: causal attention on tensor ops, at every head size and over every kind of cache.
//
// Shapes  As in attention.metal. The grid is [queries of a KV head / those of a threadgroup, kvHeads *
//         segments, splits].
// Work    The heads that share a KV head are packed with their rows, 16 queries to a pair of SIMD-groups. The
//         sums of a whole head would not fit in registers, so each side of a pair scores half of a block's
//         keys, and sums half of the values' columns. Only best scores and shares pass between them.
//         A block goes through threadgroup memory in slabs, and so is read, widened and transposed once: all
//         its keys by 64 columns, and then 16 values by all columns. The last eight SIMD-groups bring them,
//         and run ahead if they have no queries. fragments.h has the lane layout. A key that only later rows
//         see adds exactly zero, so a row does not depend on the rows beside it.
//         tensor_attention_prefill has TENSOR_QUERIES queries and every block.
//         tensor_attention_packed has WIDE_QUERIES and every `splits`-th block, and leaves partials. It runs
//         at every decode width, since it rounds differently from the kernels on SIMD-group matrices.
// Bound   One row: bandwidth. Many: the tensor units, with 512 multiply-adds for each query and key at head
//         size 256.
// Oracle  The reference attention.

#include "attend.h"
#include "fragments.h"

enum {
  SIDE_COLUMNS = PAGED_HEAD / 2,
  SIDE_SUMS = SIDE_COLUMNS / COLUMNS * OWN_SUMS,
  // The keys of one tensor op over the values.
  STEP_KEYS = 16,
  KEY_STEPS = KV_BLOCK / STEP_KEYS,
  // In words: values are [column % 8][column / 8][pair of keys]. The spare words spread lines over the banks.
  VALUE_LINE = THREADS + TILE,
  SLAB_SIZE = TILE * VALUE_LINE / 4,
  // More than a threadgroup has threads.
  NEXT_TURN = 512,
};

// A threadgroup's memory.
struct Stage {
  // Two, so that one can be brought while the other is in use.
  threadgroup uint4* slabs;
  // [pair][KEY_STEPS][LANES][OWN_ROWS].
  threadgroup half4* shares;
  // [SIMD-group][line].
  threadgroup float2* swapped;
  threadgroup Query* queries;
};

// A thread's place, and the slab whose turn it is. The sums leave no registers for addresses, so these are
// all worked out when needed from one word, which changes with every slab.
struct Seat {
  uint lane;
  uint side;
  uint pair;
  uint line;
  uint run;
  // Past THREADS in a thread that brings nothing.
  uint bringer;
  threadgroup uint4* slab;
  // The first of the lane's queries.
  threadgroup const Query* query;
};

template <uint QUERIES>
INLINE Seat seat_of(Stage stage, uint turn) {
  uint worker = turn % NEXT_TURN;
  uint lane = worker % LANES;
  uint pair = worker / (2 * LANES);
  Seat seat = {lane,
               worker / LANES % 2,
               pair,
               line_of(lane),
               run_of(lane),
               worker - (QUERIES / TILE - SIMDS) * LANES,
               stage.slabs + turn / NEXT_TURN % 2 * SLAB_SIZE,
               stage.queries + (pair * OP_ROWS + line_of(lane))};
  return seat;
}

// Whether the SIMD-group has any query.
INLINE bool is_busy(Stage stage, Seat seat) { return stage.queries[seat.pair * OP_ROWS].partial != SPARE; }

// Adds the 64 columns from `first_piece` on. The slab is [column / 16][key][column % 16].
INLINE void add_key_slab(thread float* scores, Stage stage, Seat seat, device const half* keys,
                         device const half4* queries, uint first_piece) {
  if (seat.bringer < THREADS) {
    uint key = seat.bringer / 4;
    uint at = key * HEAD_TILES + first_piece + seat.bringer % 4;
    uint4 pieces[2] = {fetch_piece(keys, at), fetch_piece(keys, at + 4)};
    threadgroup uint4* to = seat.slab + (2 * (seat.bringer / 2 % 2 * KV_BLOCK + key) + seat.bringer % 2);
    UNROLL for (uint i = 0; i < 2; i++) to[i * THREADS] = halves_of(pieces[i]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint2 rows =
      (uint2(seat.query[0].head, seat.query[TILE].head) * uint(HEAD_TILES) + first_piece) * 2u + seat.run;
  uint at = 4 * (seat.side * COLUMNS + seat.line) + seat.run;
  ROLLED for (uint end = is_busy(stage, seat) ? 4 * THREADS : 0; at < end; at += THREADS, rows += 4u) {
    half4 left[OWN_ROWS] = {queries[rows.x], queries[rows.y]};
    half4 right[OWN_OUTPUTS];
    UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) right[n] =
        ((threadgroup const half4*)seat.slab + at)[4 * TILE * n];
    multiply_fragments<half, float, half4>(scores, left, right);
  }
}

INLINE float2 larger(float2 a, float2 b) { return float2(max(a.x, b.x), max(a.y, b.y)); }

// Gives the other side of the pair a value for each of the lane's queries, and returns its own. The four
// lanes of a line have the same.
INLINE float2 swap_sides(float2 own, Stage stage, Seat seat) {
  uint at = (2 * seat.pair + seat.side) * TILE + seat.line;
  if (seat.run == 0) stage.swapped[at] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return stage.swapped[at ^ TILE];
}

INLINE threadgroup half4* shares_at(Stage stage, Seat seat, uint key_step) {
  return stage.shares + ((seat.pair * KEY_STEPS + key_step) * LANES + seat.lane) * OWN_ROWS;
}

// Leaves the side's shares, moves its queries' `best` and `total` on, and returns what their sums are to be
// scaled by. The last row sees `end` keys of this block.
INLINE float2 share_side(thread const float* scores, Stage stage, Seat seat, int end, thread float2& best,
                         thread float2& total) {
  // Four i is of query i % 2, and of the side's step i / 2.
  float4 fours[4];
  float2 before = best;
  UNROLL for (uint i = 0; i < 4; i++) {
    float4 four = float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    int seen = end - seat.query[i % 2 * TILE].unseen - int(seat.side * COLUMNS + 4 * seat.run);
    fours[i] = masked(four, score_scale(PAGED_HEAD), 0, seen - int(i / 2 * STEP_KEYS));
    best[i % 2] = best_of(fours[i], best[i % 2]);
  }
  best = larger(best, simd_shuffle_xor(best, ushort(1)));
  best = larger(best, simd_shuffle_xor(best, ushort(8)));
  best = larger(best, swap_sides(best, stage, seat));
  float2 factor = float2(factor_of(before.x, best.x), factor_of(before.y, best.y));
  UNROLL for (uint i = 0; i < 4; i++) {
    half4 four = shares_of(fours[i], best[i % 2]);
    total[i % 2] = add_shares(total[i % 2], i < 2 ? factor[i] : 1.0f, four);
    shares_at(stage, seat, 2 * seat.side + i / 2)[i % 2] = four;
  }
  return factor;
}

// Values from `end` on may hold anything, and a share of zero does not cancel a NaN, so the last one repeats.
INLINE void add_value_slab(thread float* sums, Stage stage, Seat seat, device const half* values,
                           uint key_step, uint end) {
  if (seat.bringer < PAGED_HEAD) {
    uint4 pieces[2];
    UNROLL for (uint i = 0; i < 2; i++) {
      uint key = min(key_step * STEP_KEYS + 2 * (seat.bringer % TILE) + i, end - 1);
      pieces[i] = fetch_piece(values, key * HEAD_TILES + seat.bringer / TILE);
    }
    UNROLL for (uint i = 0; i < 2; i++) pieces[i] = halves_of(pieces[i]);
    UNROLL for (uint column = 0; column < TILE; column++) {
      half2 first = as_type<half2>(uint(pieces[0][column / 2]));
      half2 second = as_type<half2>(uint(pieces[1][column / 2]));
      ((threadgroup half2*)seat.slab + seat.bringer)[column * VALUE_LINE] =
          half2(first[column % 2], second[column % 2]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (!is_busy(stage, seat)) return;
  threadgroup const half4* shares = shares_at(stage, seat, key_step);
  threadgroup const half4* own = (threadgroup const half4*)seat.slab +
                                 ((seat.line * VALUE_LINE + seat.side * SIDE_COLUMNS) / 2 + seat.run);
  half4 left[OWN_ROWS] = {shares[0], shares[1]};
  UNROLL for (uint t = 0; t < SIDE_COLUMNS / COLUMNS; t++) {
    half4 right[OWN_OUTPUTS];
    UNROLL for (uint n = 0; n < OWN_OUTPUTS; n++) right[n] = own[4 * (OWN_OUTPUTS * t + n)];
    multiply_fragments<half, float, half4>(sums + t * OWN_SUMS, left, right);
  }
}

// With SPLIT the sums become partials, and otherwise the result.
template <bool SPLIT>
INLINE void store_sums(ATTENTION_PARAMETERS, thread const float* sums, Stage stage, Seat seat, float2 best,
                       float2 total) {
  total += simd_shuffle_xor(total, ushort(1));
  total += simd_shuffle_xor(total, ushort(8));
  total += swap_sides(total, stage, seat);
  uint column = seat.side * SIDE_COLUMNS + 4 * seat.run;
  UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
    uint head = seat.query[r * TILE].head;
    uint partial = seat.query[r * TILE].partial;
    if (partial == SPARE) continue;
    if (SPLIT && column == 0) *(device float2*)(partials + partial + PAGED_HEAD) = float2(best[r], total[r]);
    device float* result = (SPLIT ? partials + partial : out + head * PAGED_HEAD) + column;
    device const float* gate = qkv + qkv_offset(p, head / p.heads, 2 * (head % p.heads) + 1) + column;
    float inverse = 1.0f / total[r];
    UNROLL for (uint i = 0; i < SIDE_COLUMNS / 16; i++) {
      uint e = 8 * i + 4 * r;
      float4 four = float4(sums[e], sums[e + 1], sums[e + 2], sums[e + 3]);
      if (!SPLIT) four *= inverse;
      if (!SPLIT && p.gated) four *= sigmoid(load4(gate + 16 * i));
      *(device float4*)(result + 16 * i) = four;
    }
  }
}

template <uint QUERIES, bool SPLIT>
INLINE void attend_tensors(ATTENTION_PARAMETERS, Stage stage, uint3 group, uint worker) {
  Packing packing = packing_of(segments, p, group, QUERIES);
  if (packing.count == 0) return;
  Span span = packing.span;
  // The first slab's barrier publishes these.
  if (worker < QUERIES) set_query(stage.queries + worker, p, packing, worker);

  float sums[SIDE_SUMS];
  UNROLL for (uint e = 0; e < SIDE_SUMS; e++) sums[e] = 0.0f;
  float2 best = float2(float(NO_SCORE));
  float2 total = float2(0.0f);
  uint turn = worker;
  uint stride = SPLIT ? p.splits : 1u;
  uint entry = span.slot * p.blocksPerSlot + span.first_block;
  int end = int(span.last_index + 1 - span.first_block * KV_BLOCK);
  do {
    device const half* keys =
        (device const half*)pool + page_offset<PAGED_HEAD>(p, blockTable[entry], span.kv_head);
    float scores[OWN_SUMS];
    UNROLL for (uint e = 0; e < OWN_SUMS; e++) scores[e] = 0.0f;
    // The head's size is taken as unknown when compiling: the loop would spill if it were unrolled.
    for (uint piece = 0; piece < p.headDim / PIECE; piece += TILE, turn += NEXT_TURN)
      add_key_slab(scores, stage, seat_of<QUERIES>(stage, turn), keys, (device const half4*)queries, piece);
    float2 factor = share_side(scores, stage, seat_of<QUERIES>(stage, turn), end, best, total);
    if (factor.x != 1.0f || factor.y != 1.0f) {
      UNROLL for (uint e = 0; e < SIDE_SUMS; e++) sums[e] *= factor[e / 4 % 2];
    }
    uint filled = uint(min(end, int(KV_BLOCK)));
    device const half* values = keys + p.kvHeads * block_halves(PAGED_HEAD);
    ROLLED for (uint key_step = 0; key_step * STEP_KEYS < filled; key_step++, turn += NEXT_TURN)
        add_value_slab(sums, stage, seat_of<QUERIES>(stage, turn), values, key_step, filled);
    end -= int(stride * KV_BLOCK);
    entry += stride;
  } while (end > 0);
  store_sums<SPLIT>(ATTENTION_NAMES, sums, stage, seat_of<QUERIES>(stage, turn), best, total);
}

kernel void tensor_attention_prefill(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup uint4 slabs[2 * SLAB_SIZE];
  threadgroup half4 shares[TENSOR_QUERIES * KV_BLOCK / 4];
  threadgroup float2 swapped[TENSOR_QUERIES];
  threadgroup Query all_queries[TENSOR_QUERIES];
  Stage stage = {slabs, shares, swapped, all_queries};
  attend_tensors<TENSOR_QUERIES, false>(ATTENTION_NAMES, stage, group, simd_index * LANES + lane);
}

kernel void tensor_attention_packed(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup uint4 slabs[2 * SLAB_SIZE];
  threadgroup half4 shares[WIDE_QUERIES * KV_BLOCK / 4];
  threadgroup float2 swapped[WIDE_QUERIES];
  threadgroup Query all_queries[WIDE_QUERIES];
  Stage stage = {slabs, shares, swapped, all_queries};
  attend_tensors<WIDE_QUERIES, true>(ATTENTION_NAMES, stage, group, simd_index * LANES + lane);
}
