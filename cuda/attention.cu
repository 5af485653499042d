// attention: gated causal attention at head size 256, over an F16 cache behind a block table.
//
// store   One warp per head of a row: norm, RoPE, then F16 queries, keys and values.
// attend  One block per KV head and QUERY_TILE (row, query head) pairs of a segment, 16 pairs a warp, with
//         an online softmax over tiles of KEY_TILE keys. When split, tile j always falls to split
//         j % splits, and a masked key adds exactly nothing, so a row does not depend on its window.
// merge   Adds the splits in order.
// Bound   Decode: latency, then bandwidth at 1 KB a token for each KV head. Prefill: shared memory, from
//         which each warp reads every tile.

#include "mma.cuh"
#include "pipeline.cuh"

namespace attention {

constexpr int HEAD = ATTENTION_HEAD;
// log2(e) / sqrt(HEAD): scores are kept as powers of two.
constexpr float SCORE_SCALE = 1.44269504f / 16.0f;

MF_DEVICE const float* partOf(const AttendParams& p, int row, int part) {
  return p.mixed + (size_t(row) * 2 * (p.heads + p.kvHeads) + part) * HEAD;
}

// Side 0 is the key and side 1 the value.
MF_DEVICE half* cached(const AttendParams& p, int slot, int side, int kvHead, int index) {
  const size_t block = p.blockTable[slot * p.blocksPerSlot + index / KV_BLOCK];
  return reinterpret_cast<half*>(p.pool) +
         (((2 * block + side) * p.kvHeads + kvHead) * KV_BLOCK + index % KV_BLOCK) * HEAD;
}

__global__ void __launch_bounds__(128) store(AttendParams p) {
  __shared__ float turns[HEAD / 2][2];
  __shared__ float normed[4][HEAD];
  startNext();
  const int r = blockIdx.y, warp = warpId(), lane = laneId(), unit = blockIdx.x * 4 + warp;
  const RowRecord row = p.rowRecords[r];
  if (row.slot < 0) return;
  if (threadIdx.x < p.ropePairs) {
    const int axis = p.axes[threadIdx.x], position = axis == 0   ? row.timeAt
                                                     : axis == 1 ? row.heightAt
                                                                 : row.widthAt;
    sincosf(position * p.frequencies[threadIdx.x], &turns[threadIdx.x][1], &turns[threadIdx.x][0]);
  }
  __syncthreads();
  if (unit >= p.heads + 2 * p.kvHeads) return;

  // Units are the query heads, the key heads, then the value heads. A lane has dimensions 2 lane + 64 i, + 1.
  const bool isQuery = unit < p.heads, isValue = unit >= p.heads + p.kvHeads;
  float2 gain[4], v[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    gain[i] = reinterpret_cast<const float2*>(isQuery ? p.queryGain : p.keyGain)[lane + 32 * i];
  half* to = isQuery ? static_cast<half*>(p.queries) + (size_t(r) * p.heads + unit) * HEAD
                     : cached(p, row.slot, isValue, (unit - p.heads) % p.kvHeads, row.index);
  awaitInputs();
  const float2* from = reinterpret_cast<const float2*>(partOf(p, r, isQuery ? 2 * unit : p.heads + unit));
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    v[i] = from[lane + 32 * i];
    squares = fmaf(v[i].y, v[i].y, fmaf(v[i].x, v[i].x, squares));
  }
  if (!isValue) {
    const float factor = rsqrtf(sumLanes(squares) / HEAD + p.epsilon);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      reinterpret_cast<float2*>(normed[warp])[lane + 32 * i] = {v[i].x * factor * gain[i].x,
                                                                v[i].y * factor * gain[i].y};
    }
    __syncwarp();
    const auto turned = [&](int d) {
      const float* x = normed[warp];
      const int pairs = p.ropePairs;
      if (d < pairs) return fmaf(x[d], turns[d][0], -x[d + pairs] * turns[d][1]);
      return d < 2 * pairs ? fmaf(x[d], turns[d - pairs][0], x[d - pairs] * turns[d - pairs][1]) : x[d];
    };
#pragma unroll
    for (int i = 0; i < 4; i++) v[i] = {turned(2 * lane + 64 * i), turned(2 * lane + 64 * i + 1)};
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    // A query's words go in the order in which lane t of `attend` takes them: word w to [w % 4][w / 4].
    const int word = lane + 32 * i;
    reinterpret_cast<uint32_t*>(to)[isQuery ? word % 4 * 32 + word / 4 : word] = packHalves(v[i].x, v[i].y);
  }
}

struct KeyTile {
  half sides[2][KEY_TILE][KV_STRIDE];
};

// Starts copying a tile. Keys past `lastKey` arrive as zeros, whatever the cache holds there.
MF_DEVICE void fetchTile(const AttendParams& p, KeyTile& to, int slot, int tile, int lastKey) {
  const half* keys = cached(p, slot, 0, blockIdx.y, tile * KEY_TILE) + 8 * laneId();
#pragma unroll
  for (int i = 0; i < 2 * KEY_TILE / 4; i++) {
    const int side = i / (KEY_TILE / 4), key = 4 * (i % (KEY_TILE / 4)) + threadIdx.x / 32;
    copy16(&to.sides[side][key][8 * laneId()], keys + (side * p.kvHeads * KV_BLOCK + key) * HEAD,
           tile * KEY_TILE + key <= lastKey);
  }
}

// A warp's running softmax for 16 pairs. Index h is 0 for the lane's pair g, and 1 for pair g + 8.
struct Softmax {
  uint32_t queries[HEAD / 16][4];
  float sums[HEAD / 8][4] = {};
  float best[2] = {-1e30f, -1e30f};
  float total[2] = {};  // This lane's share.

  // `visible[h]` is the last key of the tile that the pair may see.
  MF_DEVICE void add(const KeyTile& tile, const int (&visible)[2]) {
    const int lane = laneId();
    float scores[KEY_TILE / 8][4] = {};
    const uint32_t keys = sharedAddress(&tile.sides[0][lane % 8][8 * (lane / 8)]);
#pragma unroll
    for (int k = 0; k < HEAD / 16; k += 2) {
#pragma unroll
      for (int n = 0; n < KEY_TILE / 8; n++) {
        const uint4 b = loadMatrices(keys + sizeof(half) * (8 * n * KV_STRIDE + 16 * k));
        mmaHalves(scores[n], queries[k], b.x, b.y);
        mmaHalves(scores[n], queries[k + 1], b.z, b.w);
      }
    }

    uint32_t shares[KEY_TILE / 16][4];
    float fade[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float top = best[h];
#pragma unroll
      for (int i = 0; i < KEY_TILE / 4; i++) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = 8 * (i / 2) + 2 * (lane % 4) + i % 2 <= visible[h] ? score * SCORE_SCALE : -INFINITY;
        top = fmaxf(top, score);
      }
      top = maxLanes<4>(top);
      fade[h] = exp2f(best[h] - top);
      best[h] = top;
      total[h] *= fade[h];
#pragma unroll
      for (int n = 0; n < KEY_TILE / 8; n++) {
        const float first = exp2f(scores[n][2 * h] - top), second = exp2f(scores[n][2 * h + 1] - top);
        total[h] += first + second;
        shares[n / 2][2 * (n % 2) + h] = packHalves(first, second);
      }
    }
    if (__any_sync(ALL_LANES, fade[0] != 1.0f || fade[1] != 1.0f)) {
#pragma unroll
      for (int i = 0; i < HEAD / 2; i++) sums[i / 4][i % 4] *= fade[i % 4 / 2];
    }

    const uint32_t values = sharedAddress(&tile.sides[1][lane % 16][8 * (lane / 16)]);
#pragma unroll
    for (int k = 0; k < KEY_TILE / 16; k++) {
#pragma unroll
      for (int n = 0; n < HEAD / 8; n += 2) {
        const uint4 b = loadMatrices<true>(values + sizeof(half) * (16 * k * KV_STRIDE + 8 * n));
        mmaHalves(sums[n], shares[k], b.x, b.y);
        mmaHalves(sums[n + 1], shares[k], b.z, b.w);
      }
    }
  }
};

// A split's sums, then its best score and its total.
MF_DEVICE float* partialOf(const AttendParams& p, int row, int head, int split) {
  return p.partials + ((size_t(row) * p.heads + head) * p.splits + split) * SPLIT_STRIDE;
}

template <bool SPLIT>
__global__ void __launch_bounds__(2 * QUERY_TILE) attend(AttendParams p) {
  extern __shared__ __align__(128) char memory[];
  KeyTile* tiles = reinterpret_cast<KeyTile*>(memory);
  startNext();
  const int group = p.heads / p.kvHeads, rowsPerBlock = QUERY_TILE / group;
  // Each segment's rows fall into runs of rowsPerBlock. The last runs, which see the most keys, start first.
  SegmentRecord segment;
  int skipped = (gridDim.z - 1 - blockIdx.z) * rowsPerBlock;
  for (int i = 0;; i++) {
    if (i == p.segmentCount) return;
    segment = p.segments[i];
    if (skipped < segment.rows) break;
    skipped -= (segment.rows + rowsPerBlock - 1) / rowsPerBlock * rowsPerBlock;
  }
  const int firstRow = segment.firstRow + skipped, firstKey = segment.start + skipped;
  const int rows = min(rowsPerBlock, segment.rows - skipped), lastKey = firstKey + rows - 1;
  if (blockIdx.x * KEY_TILE > lastKey) return;

  const bool isOld = (blockIdx.x + 1) * KEY_TILE <= segment.start;
  if (!isOld) awaitInputs();
  fetchTile(p, tiles[0], segment.slot, blockIdx.x, lastKey);
  if (isOld) awaitInputs();

  const int t = laneId() % 4, firstPair = 16 * warpId(), pairs = rows * group;
  const bool computes = firstPair < pairs;
  const auto pairOf = [&](int h) { return firstPair + 8 * h + laneId() / 4; };
  const auto rowOf = [&](int h) { return min(pairOf(h), pairs - 1) / group; };
  const auto headOf = [&](int h) { return blockIdx.y * group + pairOf(h) % group; };
  const int last[2] = {firstKey + rowOf(0), firstKey + rowOf(1)};
  Softmax softmax;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const uint4* from = static_cast<const uint4*>(p.queries) +
                        (size_t(firstRow + rowOf(h)) * p.heads + headOf(h)) * 32 + 8 * t;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const uint4 words = computes ? from[i] : uint4{};
      softmax.queries[2 * i][h] = words.x, softmax.queries[2 * i][2 + h] = words.y;
      softmax.queries[2 * i + 1][h] = words.z, softmax.queries[2 * i + 1][2 + h] = words.w;
    }
  }

  for (int tile = blockIdx.x, stage = 0; tile * KEY_TILE <= lastKey; tile += gridDim.x, stage ^= 1) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if ((tile + gridDim.x) * KEY_TILE <= lastKey)
      fetchTile(p, tiles[stage ^ 1], segment.slot, tile + gridDim.x, lastKey);
    if (computes) softmax.add(tiles[stage], {last[0] - tile * KEY_TILE, last[1] - tile * KEY_TILE});
  }

#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float total = sumLanes<4>(softmax.total[h]);
    if (pairOf(h) >= pairs) continue;
    const int row = firstRow + rowOf(h), head = headOf(h);
    if constexpr (SPLIT) {
      float2* to = reinterpret_cast<float2*>(partialOf(p, row, head, blockIdx.x));
#pragma unroll
      for (int n = 0; n < HEAD / 8; n++) to[4 * n + t] = {softmax.sums[n][2 * h], softmax.sums[n][2 * h + 1]};
      if (t == 0) to[HEAD / 2] = {softmax.best[h], total};
    } else {
      const float2* gates = reinterpret_cast<const float2*>(partOf(p, row, 2 * head + 1));
      float2* to = reinterpret_cast<float2*>(p.out + (size_t(row) * p.heads + head) * HEAD);
      const float factor = 1.0f / total;
#pragma unroll
      for (int n = 0; n < HEAD / 8; n++) {
        const float2 gate = gates[4 * n + t];
        softmax.sums[n][2 * h] *= factor * sigmoid(gate.x);
        softmax.sums[n][2 * h + 1] *= factor * sigmoid(gate.y);
      }
#pragma unroll
      for (int n = 0; n < HEAD / 8; n++) to[4 * n + t] = {softmax.sums[n][2 * h], softmax.sums[n][2 * h + 1]};
    }
  }
}

__global__ void __launch_bounds__(HEAD) merge(AttendParams p) {
  static_assert(MAX_SPLITS == 64, "a lane holds the weights of two splits");
  constexpr int AT_ONCE = 32;
  startNext();
  const int head = blockIdx.x, r = blockIdx.y;
  const RowRecord row = p.rowRecords[r];
  if (row.slot < 0) return;
  const int splits = min(int(p.splits), row.index / KEY_TILE + 1);
  const float* partials = partialOf(p, r, head, 0);
  awaitInputs();

  const float gate = partOf(p, r, 2 * head + 1)[threadIdx.x];
  float2 terms[2];
  float parts[AT_ONCE];
  const auto loadParts = [&](int first) {
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      parts[i] = first + i < splits ? partials[(first + i) * SPLIT_STRIDE + threadIdx.x] : 0.0f;
  };
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int split = 32 * i + laneId();
    terms[i] = split < splits ? *reinterpret_cast<const float2*>(partials + split * SPLIT_STRIDE + HEAD)
                              : float2{-INFINITY, 0.0f};
  }
  loadParts(0);
  const float best = maxLanes(fmaxf(terms[0].x, terms[1].x));
  const float weights[2] = {exp2f(terms[0].x - best), exp2f(terms[1].x - best)};
  const float total = sumLanes(fmaf(weights[0], terms[0].y, weights[1] * terms[1].y));
  float sum = 0.0f;
#pragma unroll
  for (int half = 0; half < 2 && half * AT_ONCE < splits; half++) {
    if (half > 0) loadParts(AT_ONCE);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) sum = fmaf(__shfl_sync(ALL_LANES, weights[half], i), parts[i], sum);
  }
  p.out[(size_t(r) * p.heads + head) * HEAD + threadIdx.x] = sum / total * sigmoid(gate);
}

MF_KERNEL("attention_store", store);
MF_KERNEL("attention_whole", attend<false>);
MF_KERNEL("attention_split", attend<true>);
MF_KERNEL("attention_merge", merge);

}  // namespace attention
