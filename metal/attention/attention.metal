// attention: grouped-query attention over an f16 cache, or that of kv_codes.h. attention_* runs over pages at
// head size PAGED_HEAD, which is a constant of the library. window_* runs over a ring at WINDOW_HEAD.
//
// Shapes  As AttentionOp and WindowAttentionOp give them. queries [rows, heads, head size] f16.
//         partials [rows, heads, splits, head size + PARTIAL_EXTRA] f32.
// Work    *_prepare does a head's norm and RoPE on each SIMD-group, and stores keys and values. With no query
//         heads it is the only launch. The others run the online softmax of attend.h.
//         attention_prefill_R gives a threadgroup R rows of one head, and every block.
//         *_split gives it the heads of one row that share a KV head, and every `splits`-th visible block;
//         *_merge joins the splits in order. So a decoded row's arithmetic depends on its position alone.
//         attention_packed_16 fills its queries with those heads of several rows of one sequence, which then
//         share each load of a key or a value. A key that only later rows see adds exactly zero to a row.
//         attention_alone prepares and splits a pass of one row, and attention_merge_rotate also does the
//         rotation that follows. Each saves a launch, and changes no bit.
// Bound   At head size 256. Decoding: bandwidth, 1 KB for each cached token and KV head, against 4,096
//         multiply-adds; in a window half of each, and the rows of a block share the bytes.
//         Prefill: arithmetic, 512 multiply-adds for each query and key, and at most 32 more to rescale.
// Oracle  The reference attention and windowAttention.

#include "attend.h"
#include "rotation.h"

INLINE uint segment_end(device const SegmentRecord* segments, device const RowRecord* record) {
  return uint(segments[record->segment].start + segments[record->segment].rows);
}

// The first and the last cache index that a row sees.
INLINE uint2 seen_by(device const RowRecord* record, device const SegmentRecord* segments,
                     constant AttentionScalars& p) {
  uint index = uint(record->index);
  if (p.causal) return uint2(0u, index);
  return uint2(p.window > 0 ? max(index + 1, p.window) - p.window : 0u, segment_end(segments, record) - 1);
}

template <uint HEAD>
INLINE float head_scale(device const float* from, constant AttentionScalars& p, uint lane) {
  if (!p.normed) return 1.0f;
  float squares = 0.0f;
  UNROLL for (uint i = 0; i < HEAD; i += 4 * LANES) {
    float4 v = HEAD >= 4 * LANES || 4 * lane < HEAD ? load4(from + i + 4 * lane) : float4(0.0f);
    squares = add_dot(squares, v, v);
  }
  return inverse_rms(simd_sum(squares), HEAD, p.epsilon);
}

INLINE float normed_column(device const float* from, device const float* gain, constant AttentionScalars& p,
                           float scale, uint i) {
  return p.normed ? from[i] * gain[i] * scale : from[i];
}

// Columns `i` and `i + ropePairs`, after the norm and RoPE.
INLINE float2 rope_pair(device const float* from, device const float* gain, device const float* frequencies,
                        device const int* axes, device const RowRecord* record, constant AttentionScalars& p,
                        float scale, uint i) {
  int position = axes[i] == 0 ? record->timeAt : axes[i] == 1 ? record->heightAt : record->widthAt;
  float angle = float(position) * frequencies[i];
  float cosine = precise::cos(angle) * p.ropeScale;
  float sine = precise::sin(angle) * p.ropeScale;
  float a = normed_column(from, gain, p, scale, i);
  float b = normed_column(from, gain, p, scale, i + p.ropePairs);
  return float2(fma(a, cosine, -(b * sine)), fma(b, cosine, a * sine));
}

// A lane's columns of a head, after the norm and RoPE. A 4-bit cache's keys and queries then take the
// Hadamard transform.
INLINE void rope_columns(thread float* x, device const float* from, device const float* gain,
                         device const float* frequencies, device const int* axes,
                         device const RowRecord* record, constant AttentionScalars& p, uint lane) {
  float scale = head_scale<PAGED_HEAD>(from, p, lane);
  UNROLL for (uint part = 0; part < LANE_COLUMNS; part++) {
    uint i = part * LANES + lane;
    x[part] = normed_column(from, gain, p, scale, i);
    if (i < 2 * p.ropePairs) {
      float2 pair = rope_pair(from, gain, frequencies, axes, record, p, scale, i % p.ropePairs);
      x[part] = i < p.ropePairs ? pair.x : pair.y;
    }
  }
  if (KV_BITS == 4) hadamard_of_head(x, lane);
}

// `to` points to halves, in any address space, that are STRIDE apart.
template <uint HEAD, uint STRIDE, typename Pointer>
INLINE void norm_and_rope(Pointer to, device const float* from, device const float* gain,
                          device const float* frequencies, device const int* axes,
                          device const RowRecord* record, constant AttentionScalars& p, uint lane) {
  if (KV_BITS == 4) {
    float x[LANE_COLUMNS];
    rope_columns(x, from, gain, frequencies, axes, record, p, lane);
    UNROLL for (uint part = 0; part < LANE_COLUMNS; part++) to[(part * LANES + lane) * STRIDE] =
        half(x[part]);
    return;
  }
  float scale = head_scale<HEAD>(from, p, lane);
  for (uint i = lane; i < p.ropePairs; i += LANES) {
    float2 pair = rope_pair(from, gain, frequencies, axes, record, p, scale, i);
    to[i * STRIDE] = half(pair.x);
    to[(i + p.ropePairs) * STRIDE] = half(pair.y);
  }
  for (uint i = 2 * p.ropePairs + lane; i < HEAD; i += LANES)
    to[i * STRIDE] = half(normed_column(from, gain, p, scale, i));
}

// `raw` is the key in `qkv`, and `keys` its block in the cache.
INLINE void store_coded_entry(ATTENTION_PARAMETERS, device half* keys, device const float* raw,
                              device const RowRecord* record, uint lane) {
  uint entry = uint(record->index) % KV_BLOCK;
  float key[LANE_COLUMNS];
  rope_columns(key, raw, keyGain, frequencies, axes, record, p, lane);
  UNROLL for (uint kv_group = 0; kv_group < KV_GROUPS; kv_group++) {
    store_codes(keys, entry, kv_group, key[2 * kv_group], key[2 * kv_group + 1], lane);
    device const float* value = raw + p.kvHeads * PAGED_HEAD + kv_group * KV_GROUP + lane;
    store_codes(keys + values_offset<PAGED_HEAD>(p), entry, kv_group, value[0], value[LANES], lane);
  }
}

// A SIMD-group puts one row's key and value of one head in the cache.
template <uint HEAD>
INLINE void store_entry(ATTENTION_PARAMETERS, uint row, uint kv_head, uint lane) {
  device const RowRecord* record = rowRecords + row;
  uint index = uint(record->index);
  // A later row of the same pass takes this entry of the ring.
  if (p.capacity > 0 && index + p.capacity < segment_end(segments, record)) return;
  device half* keys =
      (device half*)pool + keys_offset<HEAD>(blockTable, p, uint(record->slot), index / KV_BLOCK, kv_head);
  device const float* raw = qkv + qkv_offset(p, row, (1 + p.gated) * p.heads + kv_head);
  if (KV_BITS < 16) {
    store_coded_entry(ATTENTION_NAMES, keys, raw, record, lane);
    return;
  }
  device half* key = keys + index % KV_BLOCK * HEAD;
  norm_and_rope<HEAD, 1>(key, raw, keyGain, frequencies, axes, record, p, lane);

  device half4* value = (device half4*)(key + values_offset<HEAD>(p));
  raw += p.kvHeads * HEAD;
  for (uint i = lane; i < HEAD / 4; i += LANES) value[i] = half4(load4(raw + 4 * i));
}

// The grid is [heads + kvHeads, rows], with one SIMD-group to a threadgroup.
template <uint HEAD>
INLINE void prepare_head(ATTENTION_PARAMETERS, uint3 group, uint lane) {
  uint row = group.y;
  device const RowRecord* record = rowRecords + row;
  if (record->slot < 0) return;
  if (group.x >= p.heads) {
    store_entry<HEAD>(ATTENTION_NAMES, row, group.x - p.heads, lane);
    return;
  }
  device half* query = (device half*)queries + (row * p.heads + group.x) * HEAD;
  device const float* raw = qkv + qkv_offset(p, row, (1 + p.gated) * group.x);
  norm_and_rope<HEAD, 1>(query, raw, queryGain, frequencies, axes, record, p, lane);
}

kernel void attention_prepare(ATTENTION_ARGUMENTS, POSITION) {
  prepare_head<PAGED_HEAD>(ATTENTION_NAMES, group, lane);
}

kernel void window_prepare(ATTENTION_ARGUMENTS, POSITION) {
  prepare_head<WINDOW_HEAD>(ATTENTION_NAMES, group, lane);
}

enum { VALUE_TILES = PAGED_HEAD / VALUE_STEP };

// The grid is [heads, rows / (8 * QUERY_TILES), segments].
template <uint QUERY_TILES>
INLINE void attend_prompt(ATTENTION_PARAMETERS, Workspace work, uint3 group, uint simd_index, uint lane) {
  device const SegmentRecord* segment = segments + group.z;
  uint skipped = group.y * QUERY_TILES * TILE;
  if (skipped >= uint(segment->rows)) return;
  uint count = min(uint(segment->rows) - skipped, QUERY_TILES * TILE);
  uint first_row = uint(segment->firstRow) + skipped;
  uint first_index = uint(segment->start) + skipped;
  uint head = group.x;
  uint worker = simd_index * LANES + lane;
  uint kv_head = head / (p.heads / p.kvHeads);
  Span span = {uint(segment->slot), kv_head, 0u, 1u, 0u, first_index, first_index + count - 1, 1u, 0u};

  device const half* first = (device const half*)queries + (first_row * p.heads + head) * PAGED_HEAD;
  stage_queries<PAGED_HEAD, QUERY_TILES>(work, span, first, p.heads * PAGED_HEAD, count, worker);
  simdgroup_float8x8 sums[QUERY_TILES * VALUE_TILES];
  float2 running[QUERY_TILES];
  attend<PAGED_HEAD, QUERY_TILES>(work, span, pool, blockTable, p, sums, running, simd_index, lane);

  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint t = 0; t < QUERY_TILES; t++) set_factor(work, t, worker, 1.0f / running[t].y);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  scale_rows<PAGED_HEAD, QUERY_TILES>(work, sums, lane);
  UNROLL for (uint i = 0; i < QUERY_TILES * VALUE_TILES; i++) {
    float2 pair = tile_pair(sums[i], (threadgroup float*)work.scores + simd_index * TILE * TILE, lane);
    uint query = i / VALUE_TILES * TILE + lane / 4;
    uint column = (simd_index * VALUE_TILES + i % VALUE_TILES) * TILE + lane % 4 * 2;
    if (query < count) {
      if (p.gated) {
        device const float* gate = qkv + qkv_offset(p, first_row + query, 2 * head + 1) + column;
        pair = pair * float2(sigmoid(gate[0]), sigmoid(gate[1]));
      }
      device float* result = out + ((first_row + query) * p.heads + head) * PAGED_HEAD + column;
      *(device float2*)result = pair;
    }
  }
}

kernel void attention_prefill_8(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[8 * PAGED_HEAD];
  threadgroup float4 scores[8 * QUERY_LANES];
  threadgroup half4 shares[8 * QUERY_LANES];
  threadgroup float factors[8 * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_prompt<1>(ATTENTION_NAMES, work, group, simd_index, lane);
}

kernel void attention_prefill_16(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[16 * PAGED_HEAD];
  threadgroup float4 scores[16 * QUERY_LANES];
  threadgroup half4 shares[16 * QUERY_LANES];
  threadgroup float factors[16 * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_prompt<2>(ATTENTION_NAMES, work, group, simd_index, lane);
}

kernel void attention_prefill_24(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[24 * PAGED_HEAD];
  threadgroup float4 scores[24 * QUERY_LANES];
  threadgroup half4 shares[24 * QUERY_LANES];
  threadgroup float factors[24 * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_prompt<3>(ATTENTION_NAMES, work, group, simd_index, lane);
}

// Attends with `count` staged queries, and stores their partials. `first` is the span's row, head and split.
template <uint HEAD, uint TILES>
INLINE void attend_partly(ATTENTION_PARAMETERS, Workspace work, Span span, uint3 first, uint count,
                          uint simd_index, uint lane) {
  simdgroup_float8x8 sums[TILES * HEAD / VALUE_STEP];
  float2 running[TILES];
  attend<HEAD, TILES>(work, span, pool, blockTable, p, sums, running, simd_index, lane);

  UNROLL for (uint t = 0; t < TILES; t++) {
    uint query = t * TILE + (simd_index * LANES + lane) / QUERY_LANES;
    uint2 place = place_of(span, query);
    uint at = partial_offset(p, first.x + place.x, first.y + place.y, first.z);
    if (lane % QUERY_LANES == 0 && query < count) *(device float2*)(partials + at + HEAD) = running[t];

    query = t * TILE + lane / 4;
    place = place_of(span, query);
    at = partial_offset(p, first.x + place.x, first.y + place.y, first.z) + first_column<HEAD>(simd_index);
    threadgroup float* scratch = (threadgroup float*)work.scores + simd_index * TILE * TILE;
    UNROLL for (uint n = 0; n < HEAD / VALUE_STEP; n++) {
      float2 pair = tile_pair(sums[t * (HEAD / VALUE_STEP) + n], scratch, lane);
      if (query < count) *(device float2*)(partials + at + n * TILE + lane % 4 * 2) = pair;
    }
  }
}

// The grid is [rows, kvHeads * tiles of heads, splits], so rows that read the same blocks run together.
// ALONE takes one row and one tile of heads. Only one threadgroup then reads a new entry, so it stores it
// too.
template <uint HEAD, bool ALONE>
INLINE void attend_split(ATTENTION_PARAMETERS, Workspace work, uint3 group, uint simd_index, uint lane) {
  uint row = group.x;
  uint split = group.z;
  device const RowRecord* record = rowRecords + row;
  if (record->slot < 0) return;
  uint2 seen = seen_by(record, segments, p);
  uint first_block = seen.x / KV_BLOCK + split;
  if (first_block * KV_BLOCK > seen.y) return;
  uint sharing = p.heads / p.kvHeads;
  uint kv_head = group.y % p.kvHeads;
  uint skipped = group.y / p.kvHeads * TILE;
  uint count = min(sharing - skipped, uint(TILE));
  uint first_head = kv_head * sharing + skipped;
  uint worker = simd_index * LANES + lane;
  Span span = {uint(record->slot), kv_head, first_block, p.splits, seen.x, seen.y, seen.y, uint(TILE), 0u};

  if (ALONE) {
    // The last SIMD-group has the fewest queries.
    if (simd_index == ATTENTION_SIMDS - 1 && seen.y / KV_BLOCK % p.splits == split) {
      store_entry<HEAD>(ATTENTION_NAMES, row, kv_head, lane);
    }
    for (uint query = simd_index; query < TILE; query += ATTENTION_SIMDS) {
      if (query < count) {
        device const float* raw = qkv + qkv_offset(p, row, (1 + p.gated) * (first_head + query));
        norm_and_rope<HEAD, TILE>(work.queries + query, raw, queryGain, frequencies, axes, record, p, lane);
      } else {
        for (uint i = lane; i < HEAD; i += LANES) work.queries[i * TILE + query] = half(0.0f);
      }
    }
    threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
  } else {
    device const half* first = (device const half*)queries + (row * p.heads + first_head) * HEAD;
    stage_queries<HEAD, 1>(work, span, first, p.heads * HEAD, count, worker);
  }
  attend_partly<HEAD, 1>(ATTENTION_NAMES, work, span, uint3(row, first_head, split), count, simd_index, lane);
}

kernel void attention_split(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[TILE * PAGED_HEAD];
  threadgroup float4 scores[TILE * QUERY_LANES];
  threadgroup half4 shares[TILE * QUERY_LANES];
  threadgroup float factors[TILE * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_split<PAGED_HEAD, false>(ATTENTION_NAMES, work, group, simd_index, lane);
}

kernel void attention_alone(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[TILE * PAGED_HEAD];
  threadgroup float4 scores[TILE * QUERY_LANES];
  threadgroup half4 shares[TILE * QUERY_LANES];
  threadgroup float factors[TILE * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_split<PAGED_HEAD, true>(ATTENTION_NAMES, work, group, simd_index, lane);
}

kernel void window_split(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[TILE * WINDOW_HEAD];
  threadgroup float4 scores[TILE * QUERY_LANES];
  threadgroup half4 shares[TILE * QUERY_LANES];
  threadgroup float factors[TILE * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_split<WINDOW_HEAD, false>(ATTENTION_NAMES, work, group, simd_index, lane);
}

template <uint TILES>
INLINE void attend_packed(ATTENTION_PARAMETERS, Workspace work, uint3 group, uint simd_index, uint lane) {
  Packing packing = packing_of(segments, p, group, TILES * TILE);
  Span span = packing.span;
  uint3 first = packing.first;
  uint count = packing.count;
  if (count == 0) return;
  device const half* own = (device const half*)queries + (first.x * p.heads + first.y) * PAGED_HEAD;
  stage_queries<PAGED_HEAD, TILES>(work, span, own, p.heads * PAGED_HEAD, count, simd_index * LANES + lane);
  attend_partly<PAGED_HEAD, TILES>(ATTENTION_NAMES, work, span, first, count, simd_index, lane);
}

kernel void attention_packed_16(ATTENTION_ARGUMENTS, POSITION) {
  threadgroup half staged[16 * PAGED_HEAD];
  threadgroup float4 scores[16 * QUERY_LANES];
  threadgroup half4 shares[16 * QUERY_LANES];
  threadgroup float factors[16 * TILE];
  threadgroup uint4 entries[ATTENTION_SIMDS * OWN_ENTRIES];
  Workspace work = {staged, scores, shares, factors, entries};
  attend_packed<2>(ATTENTION_NAMES, work, group, simd_index, lane);
}

// Stores and returns four columns of a head, all of whose SIMD-group has that head. There are at most LANES
// splits.
template <typename Scalars>
INLINE float4 merge_columns(device const float* partials, device const float* qkv, device float* out,
                            constant Scalars& p, uint2 seen, uint row, uint head, uint column, uint lane) {
  uint used = min(seen.y / KV_BLOCK - seen.x / KV_BLOCK + 1, p.splits);
  device const float* partial = partials + partial_offset(p, row, head, 0);

  float2 running = float2(float(NO_SCORE), 0.0f);
  if (lane < used)
    running = *(device const float2*)(partial + lane * (p.headDim + PARTIAL_EXTRA) + p.headDim);
  float factor = fast::exp2(max(running.x - simd_max(running.x), -120.0f));
  float share = factor / simd_sum(factor * running.y);

  float4 sum = float4(0.0f);
  for (uint split = 0; split < used; split++) {
    float weight = simd_shuffle(share, ushort(split));
    if (column < p.headDim)
      sum = fma(load4(partial + split * (p.headDim + PARTIAL_EXTRA) + column), float4(weight), sum);
  }
  // The smallest head leaves half its SIMD-group idle.
  if (column >= p.headDim) return sum;
  if (p.gated) sum *= sigmoid(load4(qkv + qkv_offset(p, row, 2 * head + 1) + column));
  *(device float4*)(out + (row * p.heads + head) * p.headDim + column) = sum;
  return sum;
}

// The grid is [heads, rows], with a thread for every four columns.
kernel void attention_merge(ATTENTION_ARGUMENTS, POSITION) {
  uint row = group.y;
  if (rowRecords[row].slot < 0) return;
  uint2 seen = seen_by(rowRecords + row, segments, p);
  merge_columns(partials, qkv, out, p, seen, row, group.x, 4 * (simd_index * LANES + lane), lane);
}

// The grid is [Hadamard blocks, rows].
kernel void attention_merge_rotate(MERGE_ROTATE_ARGUMENTS, POSITION) {
  threadgroup float4 exchange[THREADS];
  uint row = group.y;
  uint at = group.x * K_TILE + 4 * (simd_index * LANES + lane);
  float4 v = float4(0.0f);
  if (rowRecords[row].slot >= 0) {
    uint2 seen = uint2(0u, uint(rowRecords[row].index));
    v = merge_columns(partials, qkv, out, p, seen, row, at / p.headDim, at % p.headDim, lane);
  }
  v = hadamard(with_signs(v, signs, at, p.block), p.block, exchange, simd_index, lane);
  store_integers(rotated, v, row, at, p.rows, p.heads * p.headDim, p.layout, p.narrow != 0);
}
