// The 8-bit KV cache: rounding an entry into it, and streaming its tiles through shared memory as F16.
//
// Layout  For each block, side and KV head: int8 codes [KV_BLOCK][HEAD], then an F16 scale for each
//         KV_GROUP of them.
// Work    Tiles land as they are stored, RAW_STAGES at a time. Every warp widens a share of each, since at
//         one row only one warp has queries.
#pragma once

#include "pipeline.cuh"

namespace kv8 {

constexpr int MAX_CODE = 127, WARPS = QUERY_TILE / 16;

MF_DEVICE int blockOf(const AttendParams& p, int slot, int index) {
  return p.blockTable[slot * p.blocksPerSlot + index / KV_BLOCK];
}

struct Entry {
  char* codes;
  half* scales;
};

template <int HEAD>
MF_DEVICE Entry entryOf(const AttendParams& p, int block, int side, int kvHead, int index) {
  constexpr int GROUPS = HEAD / KV_GROUP, TILE_BYTES = KV_BLOCK * (HEAD + sizeof(half) * GROUPS);
  char* start =
      reinterpret_cast<char*>(p.pool) + ((2 * size_t(block) + side) * p.kvHeads + kvHead) * TILE_BYTES;
  const int at = index % KV_BLOCK;
  return {start + at * HEAD, reinterpret_cast<half*>(start + KV_BLOCK * HEAD) + at * GROUPS};
}

// The whole warp calls it. A lane has values 2 lane and 2 lane + 1 of each group.
template <int GROUPS>
MF_DEVICE void store(Entry to, const float2 (&v)[GROUPS]) {
  static_assert(KV_GROUP == 64, "a warp holds one group");
#pragma unroll
  for (int i = 0; i < GROUPS; i++) {
    // Compared as integers, a NaN is the largest magnitude, so it becomes the scale.
    const uint32_t own = max(__float_as_uint(v[i].x) & 0x7fffffffu, __float_as_uint(v[i].y) & 0x7fffffffu);
    const float largest = __uint_as_float(__reduce_max_sync(ALL_LANES, own));
    const half stored = __low2half(asHalves(packHalves(largest / MAX_CODE, 0.0f)));
    const float scale = __half2float(stored);
    const auto codeOf = [&](float x) -> signed char {
      return scale > 0.0f ? max(-MAX_CODE, min(MAX_CODE, __float2int_rn(x / scale))) : 0;
    };
    reinterpret_cast<char2*>(to.codes)[32 * i + laneId()] = {codeOf(v[i].x), codeOf(v[i].y)};
    if (laneId() == 0) to.scales[i] = stored;
  }
}

// KEY_TILE keys, then their values.
template <int HEAD>
struct RawTile {
  char codes[2 * KEY_TILE][HEAD];
  half scales[2 * KEY_TILE][HEAD / KV_GROUP];
};

// Starts copying the tile that begins at `firstKey`, which lies in `block`.
template <int HEAD>
MF_DEVICE void fetch(const AttendParams& p, RawTile<HEAD>& to, int block, int kvHead, int firstKey) {
  constexpr int STEP = 16 * 32 * WARPS;
  const int at = 16 * threadIdx.x;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const Entry from = entryOf<HEAD>(p, block, side, kvHead, firstKey);
#pragma unroll
    for (int i = 0; i < KEY_TILE * HEAD; i += STEP)
      copy16(to.codes[side * KEY_TILE] + i + at, from.codes + i + at);
    // The last warp takes the scales, since it is the least likely to have queries.
    const int piece = int(threadIdx.x) - 32 * (WARPS - 1);
    if (piece >= 0 && piece < KEY_TILE * HEAD / KV_GROUP / 8)
      copy16(to.scales[side * KEY_TILE] + 8 * piece, from.scales + 8 * piece);
  }
}

// Four codes times a scale. Under the exponent of 1024, the byte code + 128 reads as 1152 + code.
MF_DEVICE uint2 widen4(uint32_t codes, half2 scale) {
  const uint32_t bytes = codes ^ 0x80808080u;
  const auto pair = [&](uint32_t selector) {
    const half2 raised = asHalves(__byte_perm(bytes, 0x64646464u, selector));
    return asWord(__hmul2_rn(__hsub2_rn(raised, asHalves(0x64806480u)), scale));
  };
  return {pair(0x4140), pair(0x4342)};
}

// The whole block calls it. Keys from `count` on become zeros, whatever the cache holds there.
template <int HEAD, int STRIDE>
MF_DEVICE void widen(const RawTile<HEAD>& from, half (&to)[2][KEY_TILE][STRIDE], int count) {
  // A lane takes eight codes, so a warp covers STEP rows at a time.
  constexpr int PIECES = HEAD / 8, STEP = 32 / PIECES, EACH = 2 * KEY_TILE / WARPS;
  constexpr int AT_ONCE = EACH / STEP < 8 ? EACH / STEP : 8;
  const int piece = threadIdx.x % PIECES, firstRow = threadIdx.x / 32 * EACH + threadIdx.x % 32 / PIECES;
  const int side = firstRow / KEY_TILE, firstKey = firstRow % KEY_TILE;
#pragma unroll
  for (int done = 0; done < EACH; done += AT_ONCE * STEP) {
    uint2 codes[AT_ONCE];
    half scales[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      codes[i] = reinterpret_cast<const uint2*>(from.codes[firstRow + done + i * STEP])[piece];
      scales[i] = from.scales[firstRow + done + i * STEP][8 * piece / KV_GROUP];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int key = firstKey + done + i * STEP;
      const half2 scale = __half2half2(key < count ? scales[i] : __ushort_as_half(0));
      const uint2 low = widen4(codes[i].x, scale), high = widen4(codes[i].y, scale);
      reinterpret_cast<uint4*>(to[side][key])[piece] = {low.x, low.y, high.x, high.y};
    }
  }
}

}  // namespace kv8
