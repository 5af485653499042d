// Decode attention without partial sums, for a lone row that sees at most one tile of each split. With many
// such sequences, writing and reading the partial sums would cost 40% as much as reading the cache.
//
// Work    A block has one KV head of one sequence. Each warp first scores every fourth tile of keys. Once all
//         the splits' weights are known, it adds up a quarter of the dimensions of every tile of values.
// Sums    Those of `attend` and `merge`, in the same order.
#pragma once

#include "merge.cuh"
#include "softmax.cuh"

namespace attention {

constexpr int SHORT_WARPS = 4, VALUE_STAGES = 3;

template <int HEAD>
struct ShortMemory {
  static constexpr int QUARTER = HEAD / SHORT_WARPS;

  union {
    half keys[KEY_TILE][HEAD + KV_PADDING];
    half values[VALUE_STAGES][KEY_TILE][QUARTER + KV_PADDING];
  } own[SHORT_WARPS];
  // By tile: each lane's part of the mma's A operand, and each query head's best score and total. The best
  // score gives way to the tile's weight.
  uint4 shares[MAX_SPLITS][32];
  float2 terms[MAX_SPLITS][SHORT_GROUP + 1];
  float totals[SHORT_GROUP];
};

// A warp starts copying the leading dimensions of a tile's entries. Those from `live` on arrive as zeros.
template <int HEAD, int STRIDE>
MF_DEVICE void fetchEntries(half (&to)[KEY_TILE][STRIDE], const half* from, int live) {
  constexpr int PIECES = (STRIDE - KV_PADDING) / 8;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const int key = 32 / PIECES * i + laneId() / PIECES, at = 8 * (laneId() % PIECES);
    copy16(&to[key][at], from + key * HEAD + at, key < live);
  }
}

template <typename K>
__global__ void __launch_bounds__(32 * SHORT_WARPS) attendShort(AttendParams p) {
  using Memory = ShortMemory<K::HEAD>;
  constexpr int HEAD = K::HEAD, QUARTER = Memory::QUARTER;
  static_assert(sizeof(Memory) <= SHORT_BYTES + 2 * SHORT_WARPS * KEY_TILE * HEAD);
  extern __shared__ __align__(128) char bytes[];
  Memory& memory = *reinterpret_cast<Memory*>(bytes);
  startNext();
  const SegmentRecord segment = p.segments[blockIdx.y];
  if (!isShort(p, segment)) return leaveIdle();
  const int warp = warpId(), lane = laneId(), g = lane / 4, t = lane % 4,
            tiles = segment.start / KEY_TILE + 1;
  const int group = p.heads / p.kvHeads, head = blockIdx.x * group + min(g, group - 1);
  auto& own = memory.own[warp];
  const auto fetch = [&](auto& to, int side, int tile, int dimension) {
    if (tile < tiles) {
      const half* from = K::cached(p, segment.slot, side, blockIdx.x, tile * KEY_TILE) + dimension;
      fetchEntries<HEAD>(to, from, segment.start + 1 - tile * KEY_TILE);
    }
    closeCopies();
  };

  if (!isOld(segment, warp)) awaitInputs();
  fetch(own.keys, 0, warp, 0);
  awaitInputs();
  Softmax<K> softmax;
  softmax.loadQueries(p, 0, segment.firstRow, head, true);
  softmax.loadQueries(p, 1, segment.firstRow, head, false);
  for (int tile = warp; tile < tiles; tile += SHORT_WARPS) {
    awaitCopies<0>();
    __syncwarp();
    uint32_t shares[KEY_TILE / 16][4];
    float fade[2];
    softmax.reset();
    softmax.weigh(own.keys, tile * KEY_TILE, {{0, segment.start}, {0, segment.start}}, shares, fade);
    memory.shares[tile][lane] = {shares[0][0], shares[0][2], shares[1][0], shares[1][2]};
    const float total = sumLanes<4>(softmax.total[0]);
    if (t == 0) memory.terms[tile][g] = {softmax.best[0], total};
    __syncwarp();
    fetch(own.keys, 0, tile + SHORT_WARPS, 0);
  }
#pragma unroll
  for (int tile = 0; tile < VALUE_STAGES; tile++) fetch(own.values[tile], 1, tile, warp * QUARTER);

  __syncthreads();
  for (int pair = warp; pair < SHORT_GROUP; pair += SHORT_WARPS) {
    const SplitWeights splits(tiles, [&](int split) { return memory.terms[split][pair]; });
    memory.terms[lane][pair].x = splits.weights[0], memory.terms[32 + lane][pair].x = splits.weights[1];
    if (lane == 0) memory.totals[pair] = splits.total;
  }
  __syncthreads();

  float sums[QUARTER / 8][2] = {};
  for (int tile = 0, stage = 0; tile < tiles; tile++, stage = stage + 1 < VALUE_STAGES ? stage + 1 : 0) {
    awaitCopies<VALUE_STAGES - 1>();
    __syncwarp();
    const uint4 shares = memory.shares[tile][lane];
    float parts[QUARTER / 8][4] = {};
    addValues(parts, {{shares.x, 0, shares.y, 0}, {shares.z, 0, shares.w, 0}}, own.values[stage]);
    const float weight = memory.terms[tile][g].x;
#pragma unroll
    for (int i = 0; i < QUARTER / 4; i++)
      sums[i / 2][i % 2] = fmaf(parts[i / 2][i % 2], weight, sums[i / 2][i % 2]);
    __syncwarp();
    fetch(own.values[stage], 1, tile + VALUE_STAGES, warp * QUARTER);
  }

  if (g >= group) return;
  const int first = warp * QUARTER + 2 * t;
  const float* gates = K::partOf(p, segment.firstRow, 2 * head + 1) + first;
  float2 gate[QUARTER / 8];
#pragma unroll
  for (int n = 0; n < QUARTER / 8; n++)
    gate[n] = p.gated ? *reinterpret_cast<const float2*>(gates + 8 * n) : float2{};
  float* out = p.out + (size_t(segment.firstRow) * p.heads + head) * HEAD + first;
#pragma unroll
  for (int n = 0; n < QUARTER / 8; n++)
    *reinterpret_cast<float2*>(out + 8 * n) =
        finished(p, {sums[n][0], sums[n][1]}, memory.totals[g], gate[n]);
}

}  // namespace attention
