// A tile of keys and values in shared memory, and a warp's online softmax over such tiles.
#pragma once

#include "../mma.cuh"
#include "../pipeline.cuh"
#include "kind.cuh"

namespace attention {

template <int HEAD>
struct KeyTile {
  // Padded so that eight rows lie in different banks.
  static constexpr int STRIDE = HEAD + KV_PADDING;
  half sides[2][KEY_TILE][STRIDE];
};

// Starts copying a tile. Keys outside `wanted` arrive as zeros, whatever the cache holds there.
template <typename K>
MF_DEVICE void fetchTile(const AttendParams& p, KeyTile<K::HEAD>& to, int slot, int tile, int2 wanted) {
  constexpr int PIECES = K::HEAD / 8, AT_ONCE = 2 * QUERY_TILE / PIECES;
  const int at = 8 * (threadIdx.x % PIECES);
  const half* keys = K::cached(p, slot, 0, blockIdx.y, tile * KEY_TILE) + at;
#pragma unroll
  for (int i = 0; i < 2 * KEY_TILE; i += AT_ONCE) {
    const int side = i / KEY_TILE, key = i % KEY_TILE + threadIdx.x / PIECES, index = tile * KEY_TILE + key;
    copy16(&to.sides[side][key][at], keys + (side * p.kvHeads * K::run(p) + key) * K::HEAD,
           index >= wanted.x && index <= wanted.y);
  }
}

// sums += shares times a tile's values, in runs of eight dimensions.
template <int RUNS, int STRIDE>
MF_DEVICE void addValues(float (&sums)[RUNS][4], const uint32_t (&shares)[KEY_TILE / 16][4],
                         const half (&tile)[KEY_TILE][STRIDE]) {
  const uint32_t values = sharedAddress(&tile[laneId() % 16][8 * (laneId() / 16)]);
#pragma unroll
  for (int k = 0; k < KEY_TILE / 16; k++) {
#pragma unroll
    for (int n = 0; n < RUNS; n += 2) {
      const uint4 b = loadMatrices<true>(values + sizeof(half) * (16 * k * STRIDE + 8 * n));
      mmaHalves(sums[n], shares[k], b.x, b.y);
      mmaHalves(sums[n + 1], shares[k], b.z, b.w);
    }
  }
}

// A warp's running softmax for 16 pairs. Index h is 0 for the lane's pair g, and 1 for pair g + 8.
template <typename K>
struct Softmax {
  static constexpr int HEAD = K::HEAD, KV_STRIDE = KeyTile<HEAD>::STRIDE;
  uint32_t queries[HEAD / 16][4];
  float sums[HEAD / 8][4];
  float best[2];
  float total[2];  // This lane's share.

  MF_DEVICE void reset() {
#pragma unroll
    for (int i = 0; i < HEAD / 2; i++) sums[i / 4][i % 4] = 0.0f;
    best[0] = best[1] = -1e30f;
    total[0] = total[1] = 0.0f;
  }

  MF_DEVICE void loadQueries(const AttendParams& p, int h, int row, int head, bool wanted) {
    const uint4* from =
        static_cast<const uint4*>(p.queries) + (size_t(row) * p.heads + head) * (HEAD / 8) + laneId() % 4;
#pragma unroll
    for (int i = 0; i < HEAD / 32; i++) {
      const uint4 words = wanted ? from[4 * i] : uint4{};
      queries[2 * i][h] = words.x, queries[2 * i][2 + h] = words.y;
      queries[2 * i + 1][h] = words.z, queries[2 * i + 1][2 + h] = words.w;
    }
  }

  // Counts a tile's keys in `best` and `total`. It gives their shares, and the factor for the sums so far.
  MF_DEVICE void weigh(const half (&tile)[KEY_TILE][KV_STRIDE], int firstKey, const int2 (&visible)[2],
                       uint32_t (&shares)[KEY_TILE / 16][4], float (&fade)[2]) {
    const int lane = laneId();
    float scores[KEY_TILE / 8][4] = {};
    const uint32_t keys = sharedAddress(&tile[lane % 8][8 * (lane / 8)]);
#pragma unroll
    for (int k = 0; k < HEAD / 16; k += 2) {
#pragma unroll
      for (int n = 0; n < KEY_TILE / 8; n++) {
        const uint4 b = loadMatrices(keys + sizeof(half) * (8 * n * KV_STRIDE + 16 * k));
        mmaHalves(scores[n], queries[k], b.x, b.y);
        mmaHalves(scores[n], queries[k + 1], b.z, b.w);
      }
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
      float top = best[h];
#pragma unroll
      for (int i = 0; i < KEY_TILE / 4; i++) {
        float& score = scores[i / 2][2 * h + i % 2];
        const int key = firstKey + 8 * (i / 2) + 2 * (lane % 4) + i % 2;
        const bool seen = key <= visible[h].y && (!K::WINDOWED || key >= visible[h].x);
        score = seen ? score * K::SCORE_SCALE : -INFINITY;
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
  }

  MF_DEVICE void add(const KeyTile<HEAD>& tile, int firstKey, const int2 (&visible)[2]) {
    uint32_t shares[KEY_TILE / 16][4];
    float fade[2];
    weigh(tile.sides[0], firstKey, visible, shares, fade);
    if (__any_sync(ALL_LANES, fade[0] != 1.0f || fade[1] != 1.0f)) {
#pragma unroll
      for (int i = 0; i < HEAD / 2; i++) sums[i / 4][i % 4] *= fade[i % 4 / 2];
    }

    addValues(sums, shares, tile.sides[1]);
  }
};

}  // namespace attention
