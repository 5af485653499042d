// attention: grouped-query attention at head size 64, 128 or 256, over a 16-, 8- or 4-bit cache behind a
// block table, and windowed attention over a ring.
//
// Work    `store` comes first, and when decoding `merge` comes last. `attend` has one block per KV head and
//         QUERY_TILE (row, query head) pairs of a segment, 16 pairs a warp, with an online softmax over tiles
//         of KEY_TILE keys. When split, tile j always falls to split j % splits, and a masked key adds
//         exactly nothing, so a row does not depend on its batch. With many sequences a block takes several
//         splits in turn, and short.cuh takes the short sequences.
// Bound   Decode: latency, then the cache's bandwidth. Prefill: shared memory, from which each warp reads
//         every tile.

#include "runs.cuh"
#include "short.cuh"
#include "store.cuh"

namespace attention {

// A block's way through its tiles: all those of one split, then of its next split.
struct Walk {
  int first, last, splits, blocks;
  int split, tile;

  MF_DEVICE bool done() const { return tile > last; }

  MF_DEVICE Walk next() const {
    Walk walk = *this;
    walk.tile += splits;
    if (walk.done() && split + blocks < splits) walk.split += blocks, walk.tile = first + walk.split;
    return walk;
  }
};

// Shared memory holds two KeyTiles, or with codes one and then RAW_STAGES RawTiles.
template <typename K, bool SPLIT, int BITS = 16>
__global__ void __launch_bounds__(2 * QUERY_TILE) attend(AttendParams p) {
  extern __shared__ __align__(128) char memory[];
  constexpr int HEAD = K::HEAD;
  KeyTile<HEAD>* tiles = reinterpret_cast<KeyTile<HEAD>*>(memory);
  startNext();
  const int group = p.heads / p.kvHeads, rowsPerBlock = QUERY_TILE / group;
  Run run;
  if (!findRun(p, rowsPerBlock, run)) return leaveIdle();
  const SegmentRecord segment = run.segment;
  const int skipped = run.skipped;
  const int firstRow = segment.firstRow + skipped, firstKey = segment.start + skipped;
  const int rows = min(rowsPerBlock, segment.rows - skipped);
  const int2 wanted{K::visible(p, segment, segment.start).x, K::visible(p, segment, firstKey + rows - 1).y};
  const int firstTile = wanted.x / KEY_TILE, lastTile = wanted.y / KEY_TILE;
  Walk walk{firstTile, lastTile, SPLIT ? int(p.splits) : 1, run.blocks, run.block, firstTile + run.block};
  if (walk.done()) return leaveIdle();

  const auto blockOf = [&](int tile) {
    return coded::blockOf(p, segment.slot, min(tile, lastTile) * KEY_TILE);
  };
  // Every call closes a group of copies, empty or not, so that the groups can be counted.
  const auto fetchRaw = [&](coded::RawTile<HEAD, BITS>& to, int block, int tile) {
    if (tile <= lastTile) coded::fetch(p, to, block, blockIdx.y, tile * KEY_TILE);
    closeCopies();
  };
  coded::RawTile<HEAD, BITS>* raw = reinterpret_cast<coded::RawTile<HEAD, BITS>*>(tiles + 1);
  Walk ahead = walk;
  if constexpr (BITS < 16) {
    int early[RAW_STAGES], blocks[RAW_STAGES];
#pragma unroll
    for (int i = 0; i < RAW_STAGES; i++, ahead = ahead.next())
      early[i] = ahead.tile, blocks[i] = blockOf(ahead.tile);
#pragma unroll
    for (int i = 0; i < RAW_STAGES; i++) {
      if (!isOld(segment, early[i])) awaitInputs();
      fetchRaw(raw[i], blocks[i], early[i]);
    }
    awaitInputs();
  } else {
    if (!isOld(segment, walk.tile)) awaitInputs();
    fetchTile<K>(p, tiles[0], segment.slot, walk.tile, wanted);
    if (isOld(segment, walk.tile)) awaitInputs();
  }

  const int t = laneId() % 4, firstPair = 16 * warpId(), pairs = rows * group;
  const bool computes = firstPair < pairs;
  const auto pairOf = [&](int h) { return firstPair + 8 * h + laneId() / 4; };
  const auto rowOf = [&](int h) { return min(pairOf(h), pairs - 1) / group; };
  const auto headOf = [&](int h) { return blockIdx.y * group + pairOf(h) % group; };
  const int2 visible[2] = {K::visible(p, segment, firstKey + rowOf(0)),
                           K::visible(p, segment, firstKey + rowOf(1))};
  Softmax<K> softmax;
#pragma unroll
  for (int h = 0; h < 2; h++) softmax.loadQueries(p, h, firstRow + rowOf(h), headOf(h), computes);

  const auto storePartials = [&](int split) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float total = sumLanes<4>(softmax.total[h]);
      if (pairOf(h) >= pairs) continue;
      float* to = partialOf<HEAD>(p, firstRow + rowOf(h), headOf(h), split);
#pragma unroll
      for (int n = 0; n < HEAD / 8; n += 2) {
        const float *first = softmax.sums[n] + 2 * h, *second = softmax.sums[n + 1] + 2 * h;
        store4(to + 8 * n + 4 * t, {first[0], first[1], second[0], second[1]});
      }
      if (t == 0) *reinterpret_cast<float2*>(to + HEAD) = {softmax.best[h], total};
    }
  };

  for (int stage = 0; !walk.done();) {
    const int split = walk.split;
    softmax.reset();
    for (; !walk.done() && walk.split == split; walk = walk.next()) {
      if constexpr (BITS < 16) {
        // The table is read here so that widening hides the wait for it.
        const int block = blockOf(ahead.tile);
        awaitCopies<RAW_STAGES - 1>();
        __syncthreads();
        coded::widen(raw[stage], tiles->sides, wanted.y + 1 - walk.tile * KEY_TILE);
        __syncthreads();
        fetchRaw(raw[stage], block, ahead.tile);
        ahead = ahead.next();
        if (computes) softmax.add(*tiles, walk.tile * KEY_TILE, visible);
        stage = stage + 1 < RAW_STAGES ? stage + 1 : 0;
      } else {
        awaitAllCopies();
        __syncthreads();
        ahead = walk.next();
        if (!ahead.done()) fetchTile<K>(p, tiles[stage ^ 1], segment.slot, ahead.tile, wanted);
        if (computes) softmax.add(tiles[stage], walk.tile * KEY_TILE, visible);
        stage ^= 1;
      }
    }
    if (!SPLIT) break;
    storePartials(split);
  }

  if constexpr (!SPLIT) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float total = sumLanes<4>(softmax.total[h]);
      if (pairOf(h) >= pairs) continue;
      const int row = firstRow + rowOf(h), head = headOf(h);
      const float2* gates = reinterpret_cast<const float2*>(K::partOf(p, row, 2 * head + 1));
      float2* to = reinterpret_cast<float2*>(p.out + (size_t(row) * p.heads + head) * HEAD);
      const float factor = 1.0f / total;
      if (p.gated) {
#pragma unroll
        for (int n = 0; n < HEAD / 8; n++) {
          const float2 gate = gates[4 * n + t];
          softmax.sums[n][2 * h] *= factor * sigmoid(gate.x);
          softmax.sums[n][2 * h + 1] *= factor * sigmoid(gate.y);
        }
      } else {
#pragma unroll
        for (int i = 0; i < HEAD / 4; i++) softmax.sums[i / 2][2 * h + i % 2] *= factor;
      }
#pragma unroll
      for (int n = 0; n < HEAD / 8; n++) to[4 * n + t] = {softmax.sums[n][2 * h], softmax.sums[n][2 * h + 1]};
    }
  }
}

#define CACHE_KERNELS(HEAD, BITS, SUFFIX)                                      \
  MF_KERNEL("attention_store_" #HEAD SUFFIX, store<Kind<HEAD>, BITS>);         \
  MF_KERNEL("attention_whole_" #HEAD SUFFIX, attend<Kind<HEAD>, false, BITS>); \
  MF_KERNEL("attention_split_" #HEAD SUFFIX, attend<Kind<HEAD>, true, BITS>)

#define PAGED_KERNELS(HEAD)                                     \
  CACHE_KERNELS(HEAD, 16, "");                                  \
  CACHE_KERNELS(HEAD, 8, "_kv8");                               \
  CACHE_KERNELS(HEAD, 4, "_kv4");                               \
  MF_KERNEL("attention_short_" #HEAD, attendShort<Kind<HEAD>>); \
  MF_KERNEL("attention_merge_" #HEAD, merge<Kind<HEAD>>)

PAGED_KERNELS(64);
PAGED_KERNELS(128);
PAGED_KERNELS(256);
MF_KERNEL("window_store_128", store<Kind<128, true>>);
MF_KERNEL("window_split_128", attend<Kind<128, true>, true>);
MF_KERNEL("window_merge_128", merge<Kind<128, true>>);

}  // namespace attention
