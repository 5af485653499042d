// delta_chunks: the gated delta recurrence of a prompt, DELTA_CHUNK rows at a time on SIMD-group matrices
// (Yang et al., "Gated Delta Networks"). With S the state before a chunk, g[i] the product of its decays up
// to row i, and D[i][j] that of those after row j:
//
//   T = (I + beta * strictly lower(K K^T * D))^-1 beta      U = T (V - g * K S)
//   P = lower(Q K^T * D)                                    O = g * Q S + P U
//                                                           S = g[last] S + K^T (D[last] * U)
//
// Shapes  As in delta_net.metal, after delta_prepare. `solved` has a record for each chunk and value head.
// Work    Chunks lie at fixed cache indices, and the state is stored only at their edges: see
//         src/graph/settling.ts. A row meets later rows only through exact zeros, so it has the same bits
//         however a prompt is cut. Rows that a chunk lacks repeat another, with a decay of 1 and a beta of 0.
//         delta_solve does the left column, for all chunks at once. delta_chunks does the right one: a
//         SIMD-group keeps eight values of a head's state in registers, in the layout of lanes.h, and uses no
//         threadgroup memory. Everything is f32, and decays are multiplied, never divided.
// Bound   Arithmetic: 3.2 multiply-adds in SIMD-group matrices for each entry of the state and row.
// Oracle  The reference deltaNet.

#include "lanes.h"
#include "timeline.h"

enum {
  BANDS = DELTA_CHUNK / TILE,
  STATE_TILES = DELTA_HEAD / TILE,
  // In floats. A record is T, P, and then g and D[last] side by side for each row.
  SQUARE = DELTA_CHUNK * DELTA_CHUNK,
  DECAYS_AT = 2 * SQUARE,
};

INLINE simdgroup_float8x8 tile_from(float2 pair) {
  simdgroup_float8x8 tile;
  tile.thread_elements()[0] = pair.x;
  tile.thread_elements()[1] = pair.y;
  return tile;
}

INLINE float2 pair_in(thread simdgroup_float8x8& tile) {
  return float2(tile.thread_elements()[0], tile.thread_elements()[1]);
}

// One chunk of a segment. Steps count from the first replayed row.
struct Chunk {
  // The step of its first row, which is negative in a chunk that begins late.
  int first;
  int steps;
  // In `prepared`: the segment's first step.
  uint first_row;
  // In `solved`, counting chunks.
  uint record;
};

INLINE Chunk chunk_of(DELTA_NET_PARAMETERS, uint index, uint chunk) {
  device const SegmentRecord* segment = segments + index;
  Chunk own = {int(chunk * DELTA_CHUNK) - (segment->start - segment->replay) % DELTA_CHUNK,
               segment->replay + segment->rows, uint(segment->firstRow) + index * p.journalRows,
               uint(segment->firstRow) / DELTA_CHUNK + 2 * index + chunk};
  return own;
}

// In floats of `prepared`.
INLINE uint row_at(constant DeltaNetScalars& p, Chunk chunk, uint row) {
  return (chunk.first_row + uint(min(max(chunk.first + int(row), 0), chunk.steps - 1))) * p.journalWidth;
}

INLINE device float* record_of(DELTA_NET_PARAMETERS, Chunk chunk, uint head) {
  return solved + (chunk.record * p.valueHeads + head) * SOLVED_FLOATS;
}

// Keys are dealt out so that a lane's columns of two neighbouring tiles are one load of four. This is the key
// of row or column `i` of a head's tile `tile`.
INLINE uint key_of(uint tile, uint i) { return tile / 2 * 2 * TILE + tile % 2 * 2 + i / 2 * 4 + i % 2; }

// Tiles `tile`, which is even, and `tile + 1` of [row][key]. `at` is the lane's first four keys.
INLINE void load_rows(thread simdgroup_float8x8* two, device const float* prepared, uint at, uint tile) {
  float4 four = load4(prepared + at + tile * TILE);
  two[0] = tile_from(float2(four.x, four.y));
  two[1] = tile_from(float2(four.z, four.w));
}

// A tile of [key][row]. `at` is the lane's first key in each of its two rows.
INLINE simdgroup_float8x8 load_turned(device const float* prepared, uint2 at, uint tile) {
  return tile_from(float2((prepared + at.x)[key_of(tile, 0)], (prepared + at.y)[key_of(tile, 0)]));
}

// In floats of `prepared`: where a lane begins in a chunk's queries, for each band of eight rows.
struct Places {
  uint rows[BANDS];
  uint2 turned[BANDS];
};

INLINE Places places_of(constant DeltaNetScalars& p, Chunk chunk, uint key_head, uint lane) {
  Places at;
  uint first = key_head * DELTA_HEAD;
  UNROLL for (uint b = 0; b < BANDS; b++) {
    uint row = TILE * b + 2 * run_of(lane);
    at.rows[b] = row_at(p, chunk, TILE * b + line_of(lane)) + first + 4 * run_of(lane);
    at.turned[b] =
        uint2(row_at(p, chunk, row), row_at(p, chunk, row + 1)) + (first + key_of(0, line_of(lane)));
  }
  return at;
}

// Leaves the lower tiles of Q K^T and then of K K^T in `grams`.
INLINE void multiply_grams(DELTA_NET_PARAMETERS, Places at, threadgroup float* grams) {
  device const float* keys = prepared + p.keyHeads * DELTA_HEAD;
  simdgroup_float8x8 sums[2 * BANDS * BANDS];
  UNROLL for (uint i = 0; i < 2 * BANDS * BANDS; i++) sums[i] = zero_tile();
  UNROLL for (uint tile = 0; tile < STATE_TILES; tile += 2) {
    UNROLL for (uint i = 0; i < 2 * BANDS; i++) {
      simdgroup_float8x8 left[2];
      load_rows(left, i < BANDS ? prepared : keys, at.rows[i % BANDS], tile);
      UNROLL for (uint j = 0; j < 2 * (i % BANDS + 1); j++) {
        simdgroup_float8x8 right = load_turned(keys, at.turned[j / 2], tile + j % 2);
        simdgroup_multiply_accumulate(sums[i * BANDS + j / 2], left[j % 2], right, sums[i * BANDS + j / 2]);
      }
    }
  }
  UNROLL for (uint i = 0; i < 2 * BANDS * BANDS; i++)
      simdgroup_store(sums[i], grams + (i / BANDS * DELTA_CHUNK + i % BANDS) * TILE, DELTA_CHUNK);
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

// The grid is [keyHeads, chunks, segments], with one SIMD-group to a threadgroup. A lane solves one column of
// one value head. The decays factor out of the inverse, so the substitution runs without them.
kernel void delta_solve(DELTA_NET_ARGUMENTS, POSITION) {
  threadgroup float grams[2 * SQUARE];
  Chunk chunk = chunk_of(DELTA_NET_NAMES, group.z, group.y);
  if (segments[group.z].rows == 0 || chunk.first >= chunk.steps) return;
  multiply_grams(DELTA_NET_NAMES, places_of(p, chunk, group.x, lane), grams);

  uint sharing = p.valueHeads / p.keyHeads;
  uint column = lane % DELTA_CHUNK;
  device const float* rates = prepared + (2 * p.keyHeads + p.valueHeads) * DELTA_HEAD;
  for (uint first = 0; first < sharing; first += LANES / DELTA_CHUNK) {
    uint head = group.x * sharing + min(first + lane / DELTA_CHUNK, sharing - 1);
    bool stores = first + lane / DELTA_CHUNK < sharing;
    device float* record = record_of(DELTA_NET_NAMES, chunk, head);
    float x[DELTA_CHUNK];
    // g[column], and D[i][column].
    float2 decays = float2(1.0f);
    UNROLL for (uint i = 0; i < DELTA_CHUNK; i++) {
      float2 rate = *(device const float2*)(rates + row_at(p, chunk, i) + 2 * head);
      rate = uint(chunk.first + int(i)) < uint(chunk.steps) ? rate : float2(1.0f, 0.0f);
      decays *= i <= column ? float2(rate.x, 1.0f) : float2(1.0f, rate.x);
      float sum = i == column ? 1.0f : 0.0f;
      UNROLL for (uint j = 0; j < i; j++) sum = fma(-grams[SQUARE + i * DELTA_CHUNK + j], x[j], sum);
      x[i] = sum * rate.y;
      if (stores) {
        (record + column)[i * DELTA_CHUNK] = x[i] * decays.y;
        (record + column)[SQUARE + i * DELTA_CHUNK] =
            i < column ? 0.0f : grams[i * DELTA_CHUNK + column] * decays.y;
      }
    }
    if (stores) ((device float2*)(record + DECAYS_AT))[column] = decays;
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// sums += lower(square) rows, by bands. `square` is at the lane's first pair.
INLINE void add_lower(thread simdgroup_float8x8* sums, device const float* square,
                      thread const simdgroup_float8x8* rows) {
  UNROLL for (uint b = 0; b < BANDS; b++) {
    UNROLL for (uint j = 0; j <= b; j++) {
      simdgroup_float8x8 left = tile_from(*(device const float2*)(square + (b * DELTA_CHUNK + j) * TILE));
      simdgroup_multiply_accumulate(sums[b], left, rows[j], sums[b]);
    }
  }
}

// sums = rows S, for the queries or the keys at `rows`.
INLINE void rows_times_state(thread simdgroup_float8x8* sums, device const float* rows, Places at,
                             thread const simdgroup_float8x8* state) {
  UNROLL for (uint b = 0; b < BANDS; b++) sums[b] = zero_tile();
  UNROLL for (uint tile = 0; tile < STATE_TILES; tile += 2) {
    UNROLL for (uint b = 0; b < BANDS; b++) {
      simdgroup_float8x8 left[2];
      load_rows(left, rows, at.rows[b], tile);
      UNROLL for (uint i = 0; i < 2; i++)
          simdgroup_multiply_accumulate(sums[b], left[i], state[tile + i], sums[b]);
    }
  }
}

// Writes a chunk's results and folds it into `state`. `value` is the lane's first, counting through the
// heads.
INLINE void scan_chunk(DELTA_NET_PARAMETERS, thread simdgroup_float8x8* state, Chunk chunk,
                       device const SegmentRecord* segment, uint value, uint lane) {
  uint head = value / DELTA_HEAD;
  uint line = line_of(lane);
  Places at = places_of(p, chunk, head / (p.valueHeads / p.keyHeads), lane);
  device const float* keys = prepared + p.keyHeads * DELTA_HEAD;
  device const float* values = keys + p.keyHeads * DELTA_HEAD;
  device const float* record = record_of(DELTA_NET_NAMES, chunk, head);
  device const float2* decays = (device const float2*)(record + DECAYS_AT);
  record += line * DELTA_CHUNK + 2 * run_of(lane);

  simdgroup_float8x8 sums[BANDS];
  simdgroup_float8x8 deltas[BANDS];
  rows_times_state(sums, keys, at, state);
  UNROLL for (uint b = 0; b < BANDS; b++) {
    float2 v = *(device const float2*)(values + (row_at(p, chunk, TILE * b + line) + value));
    sums[b] = tile_from(v - pair_in(sums[b]) * decays[TILE * b + line].x);
    deltas[b] = zero_tile();
  }
  add_lower(deltas, record, sums);

  rows_times_state(sums, prepared, at, state);
  UNROLL for (uint b = 0; b < BANDS; b++) sums[b] = tile_from(pair_in(sums[b]) * decays[TILE * b + line].x);
  add_lower(sums, record + SQUARE, deltas);
  UNROLL for (uint b = 0; b < BANDS; b++) {
    float2 pair = pair_in(sums[b]);
    uint row = uint(chunk.first + int(TILE * b + line) - segment->replay);
    if (row < uint(segment->rows))
      *(device float2*)(out + ((uint(segment->firstRow) + row) * p.valueHeads * DELTA_HEAD + value)) = pair;
    deltas[b] = tile_from(pair_in(deltas[b]) * decays[TILE * b + line].y);
  }

  float whole = decays[DELTA_CHUNK - 1].x;
  UNROLL for (uint tile = 0; tile < STATE_TILES; tile++) {
    state[tile] = tile_from(pair_in(state[tile]) * whole);
    UNROLL for (uint b = 0; b < BANDS; b++) {
      simdgroup_float8x8 left = load_turned(keys, at.turned[b], tile);
      simdgroup_multiply_accumulate(state[tile], left, deltas[b], state[tile]);
    }
  }
}

// The grid is that of delta_net.
kernel void delta_chunks(DELTA_NET_ARGUMENTS, POSITION) {
  device const SegmentRecord* segment = segments + group.z;
  if (segment->rows == 0) return;
  uint first_value = group.y * DELTA_HEAD + (group.x * DELTA_SIMDS + simd_index) * TILE;
  write_journal(DELTA_NET_NAMES, segment, 4 * first_value + lane);

  uint value = first_value + 2 * run_of(lane);
  device float* stored = state_row(DELTA_NET_NAMES, segment, value) + key_of(0, line_of(lane));
  bool empty = segment->start == segment->replay;
  simdgroup_float8x8 state[STATE_TILES];
  UNROLL for (uint tile = 0; tile < STATE_TILES; tile++) {
    float2 held = float2(stored[key_of(tile, 0)], stored[DELTA_HEAD + key_of(tile, 0)]);
    state[tile] = tile_from(empty ? float2(0.0f) : held);
  }
  Chunk chunk = chunk_of(DELTA_NET_NAMES, group.z, 0);
  do {
    scan_chunk(DELTA_NET_NAMES, state, chunk, segment, value, lane);
    chunk.first += DELTA_CHUNK;
    chunk.record++;
    if (chunk.first != segment->replay + segment->commit) continue;
    UNROLL for (uint tile = 0; tile < STATE_TILES; tile++) {
      float2 pair = pair_in(state[tile]);
      stored[key_of(tile, 0)] = pair.x;
      stored[DELTA_HEAD + key_of(tile, 0)] = pair.y;
    }
  } while (chunk.first < chunk.steps);
}
