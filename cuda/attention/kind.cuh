// Where attention's inputs, cache and partial sums lie.
#pragma once

#include "../common.cuh"

namespace attention {

// A head size and a kind of cache. Side 0 of a cache is the key and side 1 the value.
template <int HEAD_SIZE, bool RING = false>
struct Kind {
  static constexpr int HEAD = HEAD_SIZE;
  static constexpr bool WINDOWED = RING;
  // log2(e) / sqrt(HEAD): scores are kept as powers of two.
  static constexpr float SCORE_SCALE = 1.44269504f / (HEAD == 64 ? 8.0f : HEAD == 128 ? 11.3137085f : 16.0f);

  MF_DEVICE static const float* partOf(const AttendParams& p, int row, int part) {
    return p.qkv + (size_t(row) * ((1 + p.gated) * p.heads + 2 * p.kvHeads) + part) * HEAD;
  }

  // Tokens that a head's keys, or its values, have side by side.
  MF_DEVICE static int run(const AttendParams& p) { return WINDOWED ? p.capacity : KV_BLOCK; }

  MF_DEVICE static half* cached(const AttendParams& p, int slot, int side, int kvHead, int index) {
    const size_t block = WINDOWED ? slot : p.blockTable[slot * p.blocksPerSlot + index / KV_BLOCK];
    return reinterpret_cast<half*>(p.pool) +
           (((2 * block + side) * p.kvHeads + kvHead) * run(p) + index % run(p)) * HEAD;
  }

  // The first and last key that the row at `index` sees.
  MF_DEVICE static int2 visible(const AttendParams& p, const SegmentRecord& segment, int index) {
    return {WINDOWED ? max(0, index + 1 - int(p.window)) : 0,
            !WINDOWED && p.causal ? index : segment.start + segment.rows - 1};
  }
};

// Whether no launch earlier in the same program can have stored to this tile.
MF_DEVICE bool isOld(const SegmentRecord& segment, int tile) {
  constexpr int RECENT = 64;
  return (tile + 1) * KEY_TILE <= segment.start - RECENT;
}

// Whether `attendShort` has this segment, so that `attend` and `merge` pass it over.
MF_DEVICE bool isShort(const AttendParams& p, const SegmentRecord& segment) {
  return segment.rows == 1 && uint32_t(segment.start) < p.shortKeys;
}

// A split's sums, then its best score and its total. Of each 16 sums, lane t's four lie side by side.
template <int HEAD>
MF_DEVICE float* partialOf(const AttendParams& p, int row, int head, int split) {
  return p.partials + ((size_t(row) * p.heads + head) * p.splits + split) * (HEAD + SPLIT_EXTRA);
}

}  // namespace attention
